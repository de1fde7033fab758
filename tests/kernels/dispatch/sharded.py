"""A tensor-parallel layer under `shard_map`. A script, since virtual devices must be asked for before JAX starts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jquant_kernels as kernels
from jquant_kernels import AttentionOptions, KeyValues, QFormat
from jquant_kernels.samples import random_values, random_weight, relative_error

SHARDS = 2
SPECS = (P(), P(), P("model"))


def operands(backend, dtype):
    """Replicated inputs, and for each shard its own packed weights and cache, stacked."""

    def shard(seed):
        shapes = {"table": (50, 128), "up": (128, 128), "experts": (2, 128, 128)}
        format = QFormat(bits=4, kind="table", group_size=32)
        parts = {name: kernels.pack(random_weight(shape, format, seed=seed), backend) for name, shape in shapes.items()}
        parts["down"] = random_values((128, 128), jnp.bfloat16, seed=seed)
        return parts | {"cache": KeyValues.zeros(2, 2, 64, 64, dtype)}

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *map(shard, range(SHARDS)))
    return random_values((2, 128), dtype), random_values((128,), np.float32, seed=1), stacked


def layer(backend, x, bias, stacked, index=0):
    own, ids = jax.tree.map(lambda leaf: leaf[index], stacked), jnp.array([1, 0])
    x = kernels.matmul(x, own["up"], bias, activations="float") + kernels.lookup(own["table"], ids, x.dtype)
    heads = x.reshape(2, 1, 2, 64)
    cache = kernels.append(own["cache"], heads, heads, ids, backend=backend)
    x = kernels.attention(heads, cache, ids + 1, AttentionOptions(scale=0.01), backend=backend).reshape(2, 128)
    x = kernels.expert_matmul(x, own["experts"], ids, activations="float")
    return kernels.float_matmul(x, own["down"], backend=backend)


def parallel(backend, mesh=None):
    return jax.shard_map(
        lambda *arguments: jax.lax.psum(layer(backend, *arguments), "model"), mesh=mesh, in_specs=SPECS, out_specs=P()
    )


def with_gradients(function):
    def run(x, bias, stacked):
        y, pull_back = jax.vjp(lambda x, bias: function(x, bias, stacked), x, bias)
        return y, *pull_back(y)

    return jax.jit(run)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", SHARDS)
    mesh = jax.make_mesh((SHARDS,), ("model",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    serial = with_gradients(lambda *arguments: sum(layer("reference", *arguments, index) for index in range(SHARDS)))
    expected = serial(*operands("reference", jnp.float32))
    for backend in ("cpu", "tpu"):
        actual = with_gradients(parallel(backend, mesh))(*operands(backend, jnp.float32))
        print(max(map(relative_error, actual, expected)))
