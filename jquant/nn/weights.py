"""What a layer's weight can be: floats, a `QArray`, or parts of either with rounded activations."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jquant.nn.rounding import Rounding, StaticRounding
from jquant_kernels import QArray
from jquant_kernels.bits import AnyArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Some of a layer's outputs, from one matmul. In a stack of experts, every leaf leads with the expert axis.

    Attributes:
        weight: an array or a `QArray`, output first.
        outputs: applied after the bias, with a scale for each output.
    """

    weight: AnyArray
    inputs: Rounding | None = None
    outputs: StaticRounding | None = None

    @property
    def rows(self) -> int:
        return self.weight.shape[_output_axis(self.weight.shape)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Composite:
    """Parts whose outputs stand side by side. Build one with `from_parts`."""

    parts: tuple[Part, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.parts[0].weight.shape)
        shape[_output_axis(shape)] = sum(part.rows for part in self.parts)
        return tuple(shape)


type Weight = np.ndarray | jax.Array | QArray | Composite
type HostWeight = np.ndarray | QArray | Composite


def parts_of(weight: Weight) -> tuple[Part, ...]:
    return weight.parts if isinstance(weight, Composite) else (Part(weight),)


def from_parts(parts: Sequence[Part]) -> HostWeight:
    """The simplest weight that has these parts."""
    is_plain = len(parts) == 1 and parts[0].inputs is None and parts[0].outputs is None
    return parts[0].weight if is_plain else Composite(tuple(parts))


def map_matrices(quantized: Callable[[QArray], QArray], other: Callable[[AnyArray], AnyArray], weight: Weight) -> Any:
    """`quantized` of each `QArray` in the weight, and `other` of each array outside those."""
    return jax.tree.map(
        lambda node: quantized(node) if isinstance(node, QArray) else other(node),
        weight,
        is_leaf=lambda node: isinstance(node, QArray),
    )


def map_rows(function: Callable[..., AnyArray], *parts: Part) -> Part:
    """Applies `function` to each portable leaf that has a row for every output. The rest are the first part's."""
    first = parts[0]
    outputs = jax.tree.map(function, *(part.outputs for part in parts))
    if not isinstance(first.weight, QArray):
        return Part(function(*(part.weight for part in parts)), first.inputs, outputs)
    assert first.weight.format.group_axis == "input"
    codes, scale, zero = jax.tree.map(function, *((p.weight.codes, p.weight.scale, p.weight.zero) for p in parts))
    shape = (*codes.shape[:-1], first.weight.shape[-1])
    return Part(
        dataclasses.replace(first.weight, codes=codes, scale=scale, zero=zero, shape=shape), first.inputs, outputs
    )


def _output_axis(shape: Sequence[int]) -> int:
    return max(len(shape) - 2, 0)
