"""Jobs that spread a model over virtual CPU devices, and then compile it for accelerators in their place."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jquant
from benchmarks.accelerator.weights import Llama, random_model
from jquant.nn.layer import layers
from jquant.quantization import resolve_scheme
from tests.kernels.gpu import compiler
from tests.kernels.tpu import lowering
from tests.sharding.jobs import collectives

# SmolLM2-135M's blocks, whose 9 heads two devices do not divide.
MODEL = Llama(width=576, hidden=1536, num_heads=9, num_kv_heads=3, num_layers=2, vocabulary=2048)


def compiled_for_two_hoppers(mesh, weights):
    """The collectives of a decode step, the number of its Mosaic kernels, and the model's bytes."""
    model = _spread(mesh, weights, "gpu")
    rows = 2 // model.mesh.shape.get("model", 1)
    cache = model.init_cache(rows, 64)
    hoppers = jax.sharding.Mesh(np.array(compiler.devices("sm_90", 2)), model.mesh.axis_names, model.mesh.axis_types)
    operands = _moved(hoppers, model, cache)

    def step(model, cache):
        output = model(jnp.minimum(cache.lengths, 1)[:, None], past_key_values=cache)
        return output.logits, output.past_key_values

    with compiler.targeting("sm_90"):
        text = jax.jit(step).lower(*operands).compile().as_text()
    return collectives(text), text.count('custom_call_target="mosaic_gpu'), jquant.weight_bytes(model)


def lowered_for_tpus(mesh, weights):
    """The names of the kernels in a whole generation, and its program."""
    model = _spread(mesh, weights, "tpu")
    one_process = mock.patch.object(jax.sharding.AbstractMesh, "is_multi_process", False)
    with lowering.on_chip("v5e", dict(model.mesh.shape)), one_process:
        (model,) = _moved(jax.sharding.get_abstract_mesh(), model)
        ids = jax.ShapeDtypeStruct((4, 16), jnp.int32)
        lowered = lowering.lower(
            lambda model, ids: jquant.generate(model, ids, max_new_tokens=112).sequences, model, ids
        )
        return [kernel.name for kernel in lowering.kernels_of(lowered)], lowered.as_text()


def _spread(mesh, weights, backend):
    """`weights` is a scheme, or "ordered" for int4 with an input order in every block."""
    model = random_model(MODEL.spec, resolve_scheme("int4" if weights == "ordered" else weights), "reference")
    for path, layer in layers(model) if weights == "ordered" else ():
        if layer.is_quantized and "blocks" in path:
            order = np.random.default_rng(0).permutation(layer.weight_shape[1]).astype(np.int32)
            layer.assign(dataclasses.replace(layer.export()[0], order=order), backend="reference")
    return jquant.to(model, backend=backend, mesh=mesh)


def _moved(mesh, model, *others):
    """The shapes of the operands, on a mesh that can hold no arrays. All of a model's modules share its `devices`."""
    object.__setattr__(model.placement.devices, "mesh", mesh)

    def shape(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=jax.NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(shape, (model, *others))
