"""The operand of conversion rules: a whole layer with its output axis first."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
import numpy as np

from jquant.checkpoints.open_files import FileMatrix, aligned_empty
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.nn.rounding import StaticRounding
from jquant.nn.weights import Composite, HostWeight, Part, from_parts, map_rows, parts_of
from jquant_kernels import QArray
from jquant_kernels.bits import AnyArray


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A weight on the host, in the portable layout if it is quantized, and its bias.

    Fusing, splitting and permuting only select and join rows, which is exact for weights grouped along the input.

    Attributes:
        name: the checkpoint's name for it, for error messages.
    """

    name: str
    weight: HostWeight
    bias: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def floats(self) -> np.ndarray:
        if not isinstance(self.weight, np.ndarray):
            raise CheckpointError(f"{self.name} is quantized, but this architecture needs it as floats.")
        return self.weight

    def take(self, rows: np.ndarray) -> "Linear":
        if self.bias is not None and self.bias.shape != self.shape[:1]:
            raise CheckpointError(f"{self.name} has shape {self.shape}, but its bias has shape {self.bias.shape}.")
        return Linear(self.name, from_parts(_take(self.weight, rows)), None if self.bias is None else self.bias[rows])


@dataclasses.dataclass(frozen=True, eq=False)
class UnreadLinear:
    """A `Linear` whose float matrix is still in its file."""

    name: str
    weight: FileMatrix
    bias: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape


def in_memory(linear: Linear | UnreadLinear) -> Linear:
    return linear if isinstance(linear, Linear) else Linear(linear.name, linear.weight[:], linear.bias)


def concatenate(linears: Sequence[Linear | UnreadLinear]) -> Linear:
    """The rows of all, in order. Neighbours that one matmul cannot serve exactly stay separate parts."""
    first, name = linears[0], " + ".join(linear.name for linear in linears)
    if len(linears) == 1:
        return in_memory(first)
    for other in linears:
        if other.shape[1:] != first.shape[1:] or (other.bias is None) != (first.bias is None):
            raise CheckpointError(f"{other.name} {other.shape} and {first.name} {first.shape} differ in shape or bias.")
    bias = None if first.bias is None else _join(*(linear.bias for linear in linears))
    unread = [linear.weight for linear in linears if isinstance(linear, UnreadLinear)]
    if len(unread) == len(linears) and len({matrix.dtype for matrix in unread}) == 1:
        return Linear(name, _read_joined(unread), bias)
    runs: list[list[Part]] = []
    for part in itertools.chain.from_iterable(parts_of(in_memory(linear).weight) for linear in linears):
        if runs and _can_join(runs[-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return Linear(name, from_parts([map_rows(_join, *_with_like_outputs(run)) for run in runs]), bias)


def split_experts(linear: Linear, count: int) -> Linear:
    """`[count * N, K]` as `[count, N, K]`."""
    weight, rows = linear.weight, linear.shape[0] // count
    if not isinstance(weight, Composite) and getattr(weight, "order", None) is None:
        part = map_rows(lambda leaf: leaf.reshape(count, rows, *leaf.shape[1:]), Part(weight))
        return dataclasses.replace(linear, weight=part.weight)
    # All experts are cut wherever one of them changes to another part.
    ends = itertools.accumulate(part.rows for part in parts_of(weight))
    sections = itertools.pairwise(sorted({0, rows, *(end % rows for end in ends)}))
    stacks = [
        _stack(linear.name, [_take(weight, expert * rows + np.arange(*section))[0] for expert in range(count)])
        for section in sections
    ]
    return dataclasses.replace(linear, weight=from_parts(stacks))


def _read_joined(matrices: Sequence[FileMatrix]) -> np.ndarray:
    *cuts, height = itertools.accumulate(matrix.shape[0] for matrix in matrices)
    joined = aligned_empty((height, matrices[0].shape[1]), matrices[0].dtype)
    for matrix, rows in zip(matrices, np.split(joined, cuts), strict=True):
        matrix.fill(rows)
    return joined


def _take(weight: HostWeight, rows: np.ndarray) -> list[Part]:
    parts = parts_of(weight)
    starts = np.cumsum([0, *(part.rows for part in parts)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    cuts = np.flatnonzero(np.diff(owners)) + 1

    def take(owner: int, run: np.ndarray) -> Part:
        return map_rows(lambda leaf: leaf[run - starts[owner]], parts[owner])

    return [take(owner, run) for owner, run in zip(owners[np.r_[0, cuts]], np.split(rows, cuts), strict=True)]


def _can_join(run: Sequence[Part], part: Part) -> bool:
    def shared(part: Part) -> object:
        weight = part.weight
        return part.inputs, (weight.format, weight.order, weight.table) if isinstance(weight, QArray) else None

    roundings = {jax.tree.structure(other.outputs) for other in (*run, part) if other.outputs is not None}
    return len(roundings) <= 1 and _equal(shared(run[0]), shared(part))


def _equal(first: object, second: object) -> bool:
    (left, left_structure), (right, right_structure) = jax.tree.flatten(first), jax.tree.flatten(second)
    return left_structure == right_structure and all(map(np.array_equal, left, right))  # type: ignore[operator]


def _with_like_outputs(parts: Sequence[Part]) -> Sequence[Part]:
    """Gives parts with unrounded outputs the scale of 0 that says so, if others' outputs are rounded."""
    model = next((part.outputs for part in parts if part.outputs is not None), None)

    def unrounded(part: Part) -> StaticRounding | None:
        return jax.tree.map(lambda _: np.zeros(part.rows, np.float32), model)

    return [dataclasses.replace(part, outputs=part.outputs or unrounded(part)) for part in parts]


def _stack(name: str, experts: Sequence[Part]) -> Part:
    """One part of each expert. Unlike fused rows, each keeps its own input order and input scale."""
    experts = _with_like_outputs(experts)

    def kind(part: Part) -> object:
        table = (part.weight.format, part.weight.table) if isinstance(part.weight, QArray) else None
        return table, jax.tree.map(lambda _: 0, (part.inputs, part.outputs))

    if not all(_equal(kind(experts[0]), kind(part)) for part in experts):
        raise UnsupportedModelError(f"The experts of a layer must be quantized alike, but these are not: {name:.200}")
    stacked = map_rows(lambda *leaves: _join(*(leaf[None] for leaf in leaves)), *experts)
    weight, orders = stacked.weight, [getattr(part.weight, "order", None) for part in experts]
    if any(order is not None for order in orders):
        plain = np.arange(weight.shape[-1], dtype=np.int32)
        weight = dataclasses.replace(weight, order=np.stack([plain if order is None else order for order in orders]))
    return Part(weight, jax.tree.map(lambda *leaves: np.stack(leaves), *(p.inputs for p in experts)), stacked.outputs)


def _join(*arrays: AnyArray) -> np.ndarray:
    # NumPy has no common type for bfloat16 and float16.
    mixed = len({array.dtype for array in arrays}) > 1
    return np.concatenate([array.astype(np.float32) for array in arrays] if mixed else arrays)
