"""The operations under JAX's transformations, with the CPU's kernels standing for any opaque one."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jquant_kernels as kernels
from jquant_kernels import AttentionOptions, KeyValues, QFormat
from jquant_kernels.samples import abstract, random_values, random_weight, relative_error
from tests.kernels.dispatch import sharded
from tests.kernels.test_qarray import decoded
from tests.kernels.tpu.lowering import on_chip

FORMAT = QFormat(bits=4, group_size=32, zero="point")
WEIGHTS = [random_weight((64, 64), FORMAT, seed=seed) for seed in range(2)]
MATRICES = np.stack(list(map(decoded, WEIGHTS)))
X, BIAS = random_values((2, 3, 64), np.float32), random_values((64,), np.float32, seed=1)


def multiply(x, weight, bias=None):
    return kernels.matmul(x, weight, bias, activations="float")


@pytest.fixture(scope="module")
def packed():
    return [kernels.pack(weight, "cpu") for weight in WEIGHTS]


@pytest.fixture(scope="module")
def stacked(packed):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *packed)


def test_a_batch_of_inputs_is_one_call(packed):
    batched = jax.jit(jax.vmap(jax.vmap(multiply, (0, None)), (1, None)))
    np.testing.assert_allclose(batched(X, packed[0]), X.swapaxes(0, 1) @ MATRICES[0].T, atol=1e-5)
    text = batched.lower(X, packed[0]).as_text()
    assert text.count("stablehlo.custom_call") == 1 and "while" not in text


def test_weights_and_ids_can_be_batched(stacked):
    ids = np.array([[5, 63], [0, 1]])
    products, rows = jax.jit(jax.vmap(lambda w, ids: (multiply(X[0], w), kernels.lookup(w, ids))))(stacked, ids)
    np.testing.assert_allclose(products, X[0] @ MATRICES.mT, atol=1e-5)
    np.testing.assert_allclose(rows, [MATRICES[0][ids[0]], MATRICES[1][ids[1]]], atol=1e-6)


def test_attention_and_experts_can_be_batched():
    heads, starts = X.reshape(2, 3, 1, 2, 32), np.array([0, 2, 1])

    def step(backend, heads, experts):
        cache = kernels.append(KeyValues.zeros(3, 2, 4, 32, jnp.float32), heads, heads, starts, backend=backend)
        mixed = kernels.attention(heads, cache, starts + 1, AttentionOptions(scale=0.1), backend=backend)
        stack = kernels.pack(random_weight((2, 8, 64), FORMAT), backend)
        return kernels.expert_matmul(mixed.reshape(3, 64), stack, experts, activations="float")

    experts = np.array([[0, 1, 1], [1, 0, 0]])
    expected = jax.jit(lambda: lax.map(lambda pair: step("reference", *pair), (heads, experts)))()
    assert relative_error(jax.jit(jax.vmap(lambda *pair: step("cpu", *pair)))(heads, experts), expected) < 1e-5


def test_gradients_pass_through_a_scan_over_layers(stacked):
    def loss(x, bias):
        return lax.scan(lambda x, weight: (multiply(x, weight, bias), None), x, stacked)[0].sum()

    value, (x_gradient, bias_gradient) = jax.jit(jax.value_and_grad(loss, (0, 1)))(X, BIAS)
    np.testing.assert_allclose(value, ((X @ MATRICES[0].T + BIAS) @ MATRICES[1].T + BIAS).sum(), rtol=1e-4)
    np.testing.assert_allclose(x_gradient, np.broadcast_to(MATRICES[1].sum(0) @ MATRICES[0], X.shape), atol=1e-5)
    np.testing.assert_allclose(bias_gradient, 6 * (MATRICES[1].sum(0) + 1), atol=1e-4)


def test_each_example_gets_a_gradient_straight_through_rounding(packed):
    gradient = jax.vmap(jax.grad(lambda x: kernels.matmul(x, packed[0], activations="int8")[:, 3].sum()))
    np.testing.assert_allclose(jax.jit(gradient)(X), np.broadcast_to(MATRICES[0, 3], X.shape), atol=1e-6)


def test_gradients_reach_the_rows_of_experts():
    stack, experts = random_weight((2, 8, 64), FORMAT), np.array([[0, 1, 1], [1, 1, 0]])
    gradient = jax.jit(jax.grad(lambda x, stack: kernels.expert_matmul(x, stack, experts).sum()))
    sums = np.stack([decoded(stack.expert(index)).sum(0) for index in range(2)])
    np.testing.assert_allclose(gradient(X, kernels.pack(stack, "cpu")), sums[experts], atol=1e-5)


def test_the_gradient_of_many_rows_dequantizes_an_expert_for_each_tile_of_them():
    stack, experts = random_weight((2, 8, 64), FORMAT), np.random.default_rng(0).integers(2, size=128)
    gradient = jax.jit(jax.grad(lambda x, stack: kernels.expert_matmul(x, stack, experts).sum()))
    arguments = np.ones((128, 64), np.float32), kernels.pack(stack, "cpu")
    sums = np.stack([decoded(stack.expert(index)).sum(0) for index in range(2)])
    np.testing.assert_allclose(gradient(*arguments), sums[experts], atol=1e-5)
    assert set(re.findall(r"length=(\d+)", str(jax.make_jaxpr(gradient)(*arguments)))) == {"3"}


def test_weights_stay_packed_between_the_passes():
    weight = abstract(kernels.pack(random_weight((1024, 1024), FORMAT), "cpu"))
    x, dequantized = jax.ShapeDtypeStruct((1, 1024), jnp.float32), 4 << 20

    def loss(x, weights):
        for weight in weights:
            x = jnp.tanh(multiply(x, weight))
        return x.sum()

    kept = jax.eval_shape(lambda x, weight: jax.vjp(lambda x: loss(x, [weight]), x)[1], x, weight)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept)) < dequantized / 4
    examples = jax.ShapeDtypeStruct((4, 1, 1024), jnp.float32)
    compiled = jax.jit(jax.vmap(jax.grad(loss), (0, None))).lower(examples, [weight] * 8).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * dequantized


@pytest.mark.slow
def test_shards_give_the_serial_results_and_gradients():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-m", sharded.__name__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [float(error) < 1e-5 for error in done.stdout.split()] == [True, True]


@pytest.mark.parametrize(
    ("backend", "platform", "target"), [("tpu", "tpu", "tpu_custom_call"), ("gpu", "cuda", "mosaic_gpu")]
)
def test_shards_lower_to_kernels_and_one_sum(backend, platform, target):
    operands, axes = abstract(sharded.operands(backend, jnp.bfloat16)), {"model": sharded.SHARDS}
    mesh = jax.sharding.AbstractMesh((sharded.SHARDS,), ("model",), (jax.sharding.AxisType.Auto,))
    with on_chip("v6e", axes) if backend == "tpu" else jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(sharded.parallel(backend)).trace(*operands).lower(lowering_platforms=(platform,)).as_text()
    assert text.count(f"custom_call @{target}") == 4
    assert text.count("stablehlo.all_reduce") == 1 and "all_gather" not in text
