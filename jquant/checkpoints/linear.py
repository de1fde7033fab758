"""The operand of conversion rules: a whole layer with its output axis first."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jquant.errors import CheckpointError
from jquant_kernels import QArray
from jquant_kernels.bits import AnyArray


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A float array or a portable `QArray` on the host, and its bias.

    Fusing, splitting and permuting only select and join rows, which is exact for weights grouped along the input.

    Attributes:
        name: the checkpoint's name for it, for error messages.
    """

    name: str
    weight: np.ndarray | QArray
    bias: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def floats(self) -> np.ndarray:
        if isinstance(self.weight, QArray):
            raise CheckpointError(f"{self.name} is quantized, but this architecture needs it as floats.")
        return self.weight

    def take(self, rows: np.ndarray) -> "Linear":
        bias = None if self.bias is None else self.bias[rows]
        if not isinstance(self.weight, QArray):
            return Linear(self.name, self.weight[rows], bias)
        leaves = {name: leaf[rows] for name, leaf in _row_leaves(self.weight).items()}
        return Linear(self.name, dataclasses.replace(self.weight, **leaves, shape=(len(rows), self.shape[1])), bias)


def concatenate(parts: Sequence[Linear]) -> Linear:
    """The rows of all parts, in order."""
    first, name = parts[0], " + ".join(part.name for part in parts)
    if len(parts) == 1:
        return first
    for part in parts:
        if part.shape[1:] != first.shape[1:] or (part.bias is None) != (first.bias is None):
            raise CheckpointError(f"{part.name} {part.shape} and {first.name} {first.shape} differ in shape or bias.")
    bias = None if first.bias is None else _join([part.bias for part in parts if part.bias is not None])
    if not isinstance(first.weight, QArray):
        return Linear(name, _join([part.floats for part in parts]), bias)
    weights = [part.weight for part in parts if isinstance(part.weight, QArray)]
    assert len(weights) == len(parts)
    leaves = jax.tree.map(lambda *arrays: _join(arrays), *map(_row_leaves, weights))
    shape = (sum(part.shape[0] for part in parts), first.shape[1])
    return Linear(name, dataclasses.replace(first.weight, **leaves, shape=shape), bias)


def split_experts(linear: Linear, count: int) -> Linear:
    """`[count * N, K]` as `[count, N, K]`."""
    weight, shape = linear.weight, (count, linear.shape[0] // count, linear.shape[1])
    if not isinstance(weight, QArray):
        return dataclasses.replace(linear, weight=weight.reshape(shape))
    leaves = {name: leaf.reshape(*shape[:2], -1) for name, leaf in _row_leaves(weight).items()}
    return dataclasses.replace(linear, weight=dataclasses.replace(weight, **leaves, shape=shape))


def _row_leaves(weight: QArray) -> dict[str, AnyArray]:
    assert weight.format.group_axis == "input"
    return {name: leaf for name in ("codes", "scale", "zero") if (leaf := getattr(weight, name)) is not None}


def _join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    # NumPy has no common type for bfloat16 and float16.
    mixed = len({array.dtype for array in arrays}) > 1
    return np.concatenate([array.astype(np.float32) for array in arrays] if mixed else arrays)
