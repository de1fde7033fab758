"""How each layer of a model is stored, and which kernels serve it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jquant_kernels
from jquant.nn.dense import Embed, Matrix
from jquant.nn.layer import Layer, layers
from jquant.nn.rounding import DynamicRounding, Rounding
from jquant.nn.weights import Part, Weight, parts_of
from jquant_kernels import Explanation, QArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerReport:
    """Attributes:
    formats: one for each part that has a matmul of its own.
    bits_per_weight: with scales, zeros, order and the backend's padding.
    bytes: in memory, with the bias.
    kernels: those that decode one token, for each part and each use of it.
    placement: on a mesh, how the layer is split, and what of it is padded or replicated.
    device_bytes: what one device holds of it.
    """

    path: str
    shape: tuple[int, ...]
    formats: tuple[str, ...]
    bits_per_weight: float
    bytes: int
    kernels: tuple[Explanation, ...]
    placement: str | None = None
    device_bytes: int


def inspect(model: nnx.Module) -> list[LayerReport]:
    """A report on each of jquant's layers in the model."""
    dtype = getattr(model, "dtype", None) or jnp.float32
    reports = []
    for path, layer in layers(model):
        weight, bias = layer.stored_weight(), layer.stored_bias()
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(weight))
        transposed = layer.is_quantized or layer.weight_name != "kernel"
        kernels = tuple(
            jquant_kernels.explain(matrix, dtype=dtype, backend=layer.backend, transposed=transposed, **options)
            for matrix, options in _uses(layer)
        )
        reports.append(
            LayerReport(
                path=path,
                shape=layer.weight_shape,
                formats=tuple(map(_describe, parts_of(_local_weight(layer)))),
                bits_per_weight=8 * size / math.prod(layer.weight_shape),
                bytes=size + (0 if bias is None else bias.nbytes),
                kernels=kernels,
                placement=None if layer.placement is None else layer.placement.describe(),
                device_bytes=sum(map(_device_bytes, jax.tree.leaves((weight, bias)))),
            )
        )
    return reports


def verify_kernels(model: nnx.Module, dtype: DTypeLike) -> None:
    """On a real GPU or TPU, checks each layer's decode kernel against the reference now, and not in the first call."""
    for _, layer in layers(model):
        for matrix, options in _uses(layer):
            jquant_kernels.verify(matrix, dtype, **options)


def _uses(layer: Layer) -> Iterator[tuple[QArray | jax.Array, dict[str, Any]]]:
    if not isinstance(layer, Matrix):
        return
    for part in parts_of(_local_weight(layer)):
        if isinstance(layer, Embed):
            yield part.weight, {"operation": "lookup"}
        if not isinstance(layer, Embed) or layer.role == "head":
            bias = None if layer.bias is None else jax.ShapeDtypeStruct((part.rows,), jnp.float32)
            yield part.weight, {"activations": layer.activations_of(part), "bias": bias}


def _local_weight(layer: Layer) -> Weight:
    return layer.stored_weight() if layer.placement is None else layer.placement.local_shapes(layer)


def _device_bytes(leaf: jax.Array) -> int:
    sharding = getattr(leaf, "sharding", None)
    return math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape) * leaf.dtype.itemsize


def _describe(part: Part) -> str:
    weight = part.weight
    words = [str(weight.format if isinstance(weight, QArray) else weight.dtype)]
    if getattr(weight, "order", None) is not None:
        words.append("reordered")
    words += [
        f"{side}:{_name(rounding)}" for side, rounding in (("in", part.inputs), ("out", part.outputs)) if rounding
    ]
    return " ".join(words)


def _name(rounding: Rounding) -> str:
    if not isinstance(rounding, DynamicRounding):
        return f"{rounding.grid}/static"
    scope = "tensor" if rounding.per_tensor else f"g{rounding.group_size}" if rounding.group_size else "token"
    return f"{rounding.grid}/{scope}"
