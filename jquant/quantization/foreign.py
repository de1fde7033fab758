"""Puts jquant's layers in the place of Flax's, in anybody's model."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jquant.nn.dense import Dense, Embed


class GeneralDense(Dense):
    """Contracts the input's `axes` into outputs of shape `features`, like `nnx.LinearGeneral`."""

    def __init__(self, in_features: int, features: tuple[int, ...], axes: tuple[int, ...], **options: Any) -> None:
        super().__init__(in_features, math.prod(features), **options)
        self.features, self.axes = features, axes

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        axes = sorted(axis % inputs.ndim for axis in self.axes)
        kept = inputs.ndim - len(axes)
        y = super().__call__(jax.lax.collapse(jnp.moveaxis(inputs, axes, range(kept, inputs.ndim)), kept))
        y = y.reshape(*y.shape[:-1], *self.features)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def adopted[Model: nnx.Module](model: Model) -> Model:
    """A copy of the model that shares its arrays.

    Subclasses and layers with a `dot_general` of their own stay, since they may compute something else. So do layers
    that hold a stack of kernels, for `nnx.scan` or batch axes.
    """
    flattened: dict[int, nnx.Param[jax.Array]] = {}

    def flat(variable: Any, *shape: int) -> Any:
        return None if variable is None else flattened.setdefault(id(variable), nnx.Param(variable[...].reshape(shape)))

    def adopt(_: object, node: Any) -> Any:
        layer: Dense | Embed
        if type(node) is nnx.Embed and node.embedding.ndim == 2:
            # Whether `attend` will be called cannot be seen, so the table gets a head's precision.
            layer = Embed(node.num_embeddings, node.features, role="head", dtype=node.dtype or node.embedding.dtype)
            layer.embedding = node.embedding
        elif type(node) is nnx.Linear and node.kernel.ndim == 2 and node.dot_general is jax.lax.dot_general:
            layer = GeneralDense(node.in_features, (node.out_features,), (-1,), **_options(node))
            layer.kernel, layer.bias = node.kernel, node.bias
        elif type(node) is nnx.LinearGeneral and _is_one_matrix(node):
            layer = GeneralDense(math.prod(node.in_features), tuple(node.out_features), node.axis, **_options(node))
            layer.kernel, layer.bias = flat(node.kernel, layer.in_features, -1), flat(node.bias, -1)
        else:
            return node
        return layer

    return nnx.recursive_map(adopt, nnx.clone(model))


def _is_one_matrix(node: nnx.LinearGeneral) -> bool:
    is_plain = node.dot_general is None and node.dot_general_cls is None
    return is_plain and node.kernel.shape == (*node.in_features, *node.out_features)


def _options(node: nnx.Linear | nnx.LinearGeneral) -> dict[str, Any]:
    # Flax promotes the input to the kernel's dtype, which only a float32 kernel can widen.
    dtype: DTypeLike | None = node.dtype or (jnp.float32 if node.kernel.dtype == jnp.float32 else None)
    return {"use_bias": node.bias is not None, "dtype": dtype}
