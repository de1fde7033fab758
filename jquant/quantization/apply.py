"""Quantizes or repacks a model that is already in memory."""

from typing import TypeVar

import jax.numpy as jnp
from flax import nnx

import jquant_kernels
from jquant.errors import SchemeError
from jquant.models import Transformer
from jquant.nn.dense import Dense, Embed, Matrix
from jquant.nn.layer import Layer, layers
from jquant.quantization.rounding import quantize_array
from jquant.quantization.schemes import Scheme, resolve_scheme
from jquant_kernels import QArray

Model = TypeVar("Model", bound=nnx.Module)


def quantize(model: Model, scheme: str | Scheme) -> Model:
    """A quantized copy of any NNX model. Its `nnx.Linear` and `nnx.Embed` layers become jquant's."""
    scheme = resolve_scheme(scheme)
    model = nnx.recursive_map(lambda _, node: _adopt(node), nnx.clone(model))
    found = list(layers(model))
    scheme.check_rules(found)
    chosen = [(path, layer, recipe) for path, layer in found if (recipe := scheme.recipe(path, layer))]
    if not chosen:
        raise SchemeError("The scheme quantizes no layer of this model, which needs dense or embedding layers.")
    for path, layer, recipe in chosen:
        assert isinstance(layer, Matrix)
        weight, _ = layer.export()
        if isinstance(weight, QArray):
            raise SchemeError(f"{path} is already quantized; start from the float model.")
        layer.assign(quantize_array(weight, recipe, name=path), backend=layer.backend)
        layer.activations = recipe.activations
    return model


def to(model: Model, *, backend: str) -> Model:
    """A copy of the model with the same weights, packed for another backend."""
    name = jquant_kernels.resolve_backend(backend)
    model = nnx.clone(model)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Layer):
            module.assign(*module.export(), backend=name)
        elif isinstance(module, Transformer):
            module.backend = name
    return model


def _adopt(node: object) -> object:
    """Our layer in place of Flax's. Subclasses stay, since they may compute something else."""
    layer: Dense | Embed
    if type(node) is nnx.Linear:
        # Flax promotes the input to the kernel's dtype, which only a float32 kernel can widen.
        dtype = node.dtype or (jnp.float32 if node.kernel.dtype == jnp.float32 else None)
        layer = Dense(node.in_features, node.out_features, use_bias=node.bias is not None, dtype=dtype)
        layer.kernel, layer.bias = node.kernel, node.bias
    elif type(node) is nnx.Embed:
        # Whether `attend` will be called cannot be seen, so the table gets a head's precision.
        layer = Embed(node.num_embeddings, node.features, role="head", dtype=node.dtype or node.embedding.dtype)
        layer.embedding = node.embedding
    else:
        return node
    return layer
