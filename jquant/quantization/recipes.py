"""How one matrix is stored, and what is rounded around it."""

import dataclasses
from typing import Literal, Self, get_args

import numpy as np

from jquant.errors import SchemeError
from jquant.nn.rounding import DynamicRounding, Grid
from jquant_kernels import Activations, QFormat


@dataclasses.dataclass(frozen=True)
class Search:
    """Tries 16 ranges for each group and keeps the least squared error, weighted by how large each input is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extremes:
    """Plain rounding: the grid spans a group's least and greatest weights or, without a zero, its largest magnitude.

    Attributes:
        level: where the largest magnitude lands; by default on the grid's highest level.
        per_tensor: whether the whole matrix gives the extremes.
    """

    level: float | None = None
    per_tensor: bool = False


@dataclasses.dataclass(frozen=True)
class PowerOfTwo:
    """The least power of two that clips no weight by more than a seventh, as in the MX formats."""


@dataclasses.dataclass(frozen=True)
class HalfExtremes:
    """`Extremes()` with a shift, but on a float16 matrix each operation is rounded to float16, as in DeepSpeed."""


Ranges = Search | Extremes | HalfExtremes | PowerOfTwo


@dataclasses.dataclass(frozen=True)
class Static:
    """Activations on a signed `grid`, with one scale: that of the largest magnitude in the calibration data."""

    grid: Grid = "int8"

    def __post_init__(self) -> None:
        grids = [grid for grid in get_args(Grid) if not grid.startswith("u")]
        if self.grid not in grids:
            raise SchemeError(f"Static activations take one of the grids {', '.join(grids)}, not {self.grid!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How one matrix is stored and multiplied.

    Attributes:
        table: the 16 ascending values of a table format.
        ranges: how scales are chosen. Searches of fp8 formats take the extremes, since their steps are relative.
        scale_dtype: float16 gives way to float32 for a matrix whose scales it cannot hold.
        activations: what the kernels may do to the input; see `jquant.nn.matmul`.
        inputs: a rounding of the input that takes the place of `activations`.
        outputs: a rounding of the output, after the bias.
    """

    format: QFormat
    table: tuple[float, ...] | None = None
    ranges: Ranges = Search()
    scale_dtype: Literal["float16", "float32"] = "float16"
    activations: Activations = "auto"
    inputs: DynamicRounding | Static | None = None
    outputs: Static | None = None

    def __post_init__(self) -> None:
        for name, kind, example in (
            ("format", QFormat, "QFormat(bits=8)"),
            ("ranges", Ranges, "Search(), Extremes() or PowerOfTwo()"),
            ("inputs", DynamicRounding | Static | None, "DynamicRounding(grid='int8'), Static() or None"),
            ("outputs", Static | None, "Static() or None"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise SchemeError(f"A recipe's `{name}` is {getattr(self, name)!r}; use {example}.")
        for name, choices in (("scale_dtype", ("float16", "float32")), ("activations", get_args(Activations))):
            if getattr(self, name) not in choices:
                raise SchemeError(f"A recipe's `{name}` is {getattr(self, name)!r}; use {', '.join(choices)}.")
        if (self.table is not None) != (self.format.kind == "table"):
            raise SchemeError("A recipe has a `table` if its format's kind is 'table', and not otherwise.")
        if self.table is not None:
            table = tuple(map(float, self.table))
            if len(table) != 16 or table != tuple(sorted(table)) or not table[0] < 0 < table[-1]:
                raise SchemeError(f"A table needs 16 ascending values on both sides of zero, not {self.table}.")
            object.__setattr__(self, "table", table)
        level = self.ranges.level if isinstance(self.ranges, Extremes) else None
        if self.format.zero and (level is not None or isinstance(self.ranges, PowerOfTwo)):
            raise SchemeError(f"{self.ranges} is for symmetric formats, but {self.format} has a zero.")
        if isinstance(self.ranges, HalfExtremes) and (self.format.zero, self.scale_dtype) != ("shift", "float32"):
            raise SchemeError("HalfExtremes needs a format whose zero is 'shift', and float32 scales.")
        if level is not None and not level > 0:
            raise SchemeError(f"The level of Extremes must be positive, not {level}.")

    def for_dtype(self, dtype: np.dtype) -> Self:
        """What the recipe comes to for a matrix of this dtype."""
        is_plain = isinstance(self.ranges, HalfExtremes) and dtype != np.float16
        return dataclasses.replace(self, ranges=Extremes()) if is_plain else self

    @property
    def is_by_row(self) -> bool:
        """Whether each row is rounded alone, so that a matrix can be quantized in pieces."""
        return self.format.group_axis == "input" and not (isinstance(self.ranges, Extremes) and self.ranges.per_tensor)

    @property
    def is_searched(self) -> bool:
        return isinstance(self.ranges, Search) and self.format.kind in ("int", "table")

    @property
    def is_static(self) -> bool:
        return isinstance(self.inputs, Static) or self.outputs is not None
