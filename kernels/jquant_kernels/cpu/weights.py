"""How generated code reads the CPU layout, for every format."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Size
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES, InstructionSet
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Cursor, Pointer, Variable
from jquant_kernels.cpu.codegen.values import (
    Operand,
    Value,
    ceil_div,
    concatenate,
    constant,
    minimum,
    multiply_add,
    where,
)
from jquant_kernels.cpu.codegen.vectors import decode_float, widen
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group, check_format, plane_widths, step_columns
from jquant_kernels.qarray import TABLE_SIZE, QArray, QFormat

_EVERY_BYTE = 0x01010101
# How much larger an fp8 number is than the float16 that has its sign, exponent and mantissa.
_HALF_FACTORS = {"float8_e4m3fn": 256.0, "float8_e5m2": 1.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """What machine code depends on: the format without its group size, and the dtypes of the leaves.

    Attributes:
        is_blockwise: whether each block is a group, which spares a loop a tenth of its instructions.
    """

    format: QFormat
    scale_dtype: np.dtype
    zero_dtype: np.dtype | None
    is_blockwise: bool

    @classmethod
    def of(cls, weight: QArray) -> "Encoding":
        check_format(weight)
        zero_dtype = np.dtype(np.uint8 if weight.zero is None else weight.zero.dtype) if weight.format.zero else None
        format = dataclasses.replace(weight.format, group_size=None)
        scale_dtype, is_blockwise = np.dtype(weight.scale.dtype), blocks_per_group(weight) == 1
        return cls(format=format, scale_dtype=scale_dtype, zero_dtype=zero_dtype, is_blockwise=is_blockwise)

    def __str__(self) -> str:
        parts = (self.format.kind, self.format.bits, self.scale_dtype, self.format.zero, self.zero_dtype)
        return "/".join(str(part) for part in parts if part is not None)

    @property
    def midpoint(self) -> int:
        """What integer codes lose before they are scaled, in a format without zeros."""
        return 0 if self.format.zero else 1 << self.format.bits - 1


def leaves(weight: QArray) -> list[jax.Array | None]:
    """The operands that `Weights` reads. Its attribute is `blocks_per_group`."""
    return [weight.codes, weight.scale, weight.zero, weight.table]


class Weights:
    """The leaves of a packed matrix or stack among a call's operands. Panels are numbered through the whole stack."""

    def __init__(
        self,
        frame: Frame,
        isa: InstructionSet,
        encoding: Encoding,
        *,
        is_stack: bool = False,
        attribute: str = "blocks_per_group",
    ) -> None:
        self.isa, self.encoding, self.format, self.is_stack = isa, encoding, encoding.format, is_stack
        self.half_factor = _HALF_FACTORS.get(self.format.kind) if isa.converts_halves else None
        self.blocks_per_group = frame.attribute(attribute, np.int64)
        self.codes, shape = frame.operand("codes", np.uint32, *[None] * (2 + is_stack), self.format.bits, LANES)
        self.experts, self.panels, self.blocks = shape[0] if is_stack else constant(1), shape[-4], shape[-3]
        is_within_row = (self.blocks_per_group > 0) & (self.blocks_per_group <= self.blocks)
        if encoding.is_blockwise:
            is_within_row, self.blocks_per_group = self.blocks_per_group.equals(1), constant(1)
        frame.require(is_within_row, "the group size does not fit `codes`")
        self.groups = ceil_div(self.blocks, self.blocks_per_group)
        per_group: list[Size] = [*shape[:-3], self.groups, LANES]
        self.scale = frame.operand("scale", encoding.scale_dtype, *per_group)[0]
        self.zero = None if encoding.zero_dtype is None else frame.operand("zero", encoding.zero_dtype, *per_group)[0]
        self.table = frame.operand("table", np.float32, TABLE_SIZE)[0] if self.format.kind == "table" else None

    def require_shape(self, frame: Frame, rows: Value, columns: Value) -> None:
        fits = ceil_div(rows, LANES).equals(self.panels) & ceil_div(columns, BLOCK).equals(self.blocks)
        frame.require(fits, "`codes` does not fit the shape of the weight")

    def stream(self, streams: int = 1) -> tuple[Pointer, Value] | None:
        """The start and the bytes of the first of the codes' `streams`, if a product reads them all."""
        size = ceil_div(self.panels, streams) * self.blocks * (self.format.bits * CACHE_LINE)
        return None if self.is_stack else (self.codes, size)

    def strip(self, expert: Value, first: Value, width: int, apart: Operand = 1) -> list[Value]:
        """Panels of one matrix that lie so far `apart`, filled up with repeats of its last."""
        return [expert * self.panels + minimum(first + at * apart, self.panels - 1) for at in range(width)]

    def walk(
        self, panels: Sequence[Value], lane: Value | None = None, span: tuple[Value, Value] | None = None
    ) -> Iterator[tuple[Value, list["Block"]]]:
        """Loops along the panels, or a `span` of their blocks, giving each block's number and its part of each."""
        words_per_block = self.format.bits * LANES
        first, end = span or (constant(0), self.blocks)
        starts = [
            (Cursor(self.codes + (panel * self.blocks + first) * words_per_block), panel * self.groups * LANES)
            for panel in panels
        ]
        passed = first // self.blocks_per_group
        group, group_end = Variable(passed * LANES), Variable((passed + 1) * self.blocks_per_group)
        for index in loop(first, end):
            yield index, [Block(self, words.take(words_per_block), at + group.value, lane) for words, at in starts]
            is_last = group_end.value.equals(index + 1)
            group.value += LANES if self.encoding.is_blockwise else where(is_last, LANES, 0)
            group_end.value += where(is_last, self.blocks_per_group, 0)


@dataclasses.dataclass(frozen=True)
class Block:
    """32 columns of a panel. Each lane is a row, unless `lane` picks one row for all of them.

    Attributes:
        group: where the block's scales and zeros lie.
    """

    weights: Weights
    words: Pointer
    group: Value
    lane: Value | None

    def codes(self, step: int) -> Value:
        """The four codes of a step, each in a byte of its own."""
        codes, bits_below = constant(0, np.uint32), 0
        for width in plane_widths(self.weights.format.bits):
            word, field = divmod(step, 8 // width)
            words = self._load(self.words + (bits_below + word) * LANES)
            codes |= (words >> field * width & ((1 << width) - 1) * _EVERY_BYTE) << bits_below
            bits_below += width
        return codes

    def scale(self) -> Value:
        return widen(self.weights.isa, self._load(self.weights.scale + self.group))

    def zero(self) -> Value:
        assert self.weights.zero is not None
        return widen(self.weights.isa, self._load(self.weights.zero + self.group))

    def columns(self) -> Iterator[tuple[int, Value]]:
        """Each column's number and float32 values. Multiplied by `factor`, they are the weights."""
        weights, format = self.weights, self.weights.format
        if weights.half_factor is not None:
            yield from self._columns_through_halves()
            return
        zero = self.zero() if format.zero else constant(weights.encoding.midpoint, np.float32)
        scale = self.scale()
        for step, columns in enumerate(step_columns(format.bits).tolist()):
            for byte, column in enumerate(columns):
                code = self.codes(step) >> 8 * byte & 0xFF
                if weights.table is not None:
                    yield column, weights.isa.lookup_floats(weights.table, code)
                elif format.kind != "int":
                    yield column, decode_float(code, jnp.dtype(format.kind))
                elif format.zero == "shift":
                    yield column, multiply_add(code.view(np.int32).astype(np.float32), scale, 0 - zero)
                else:
                    # In the low bits of 2 ** 23 a code is already a float, which saves converting it.
                    base = constant(2**23, np.float32)
                    yield column, (code | base.view(np.uint32)).view(np.float32) - (base + zero)

    def factor(self) -> Value:
        if self.weights.half_factor is not None:
            return self.scale() * self.weights.half_factor
        return constant(1, np.float32, LANES) if self.weights.format.zero == "shift" else self.scale()

    def prefetch(self, blocks_ahead: Value, groups_ahead: Value, words_ahead: Value, words: int) -> None:
        """The `words` start so many blocks and words ahead."""
        for word in range(words):
            (self.words + (blocks_ahead * self.weights.format.bits + words_ahead) * LANES + word * LANES).prefetch()
        self.prefetch_scales(groups_ahead)

    def prefetch_scales(self, groups_ahead: Value) -> None:
        for leaf in (self.weights.scale, self.weights.zero):
            if leaf is not None:
                (leaf + groups_ahead * LANES + self.group).prefetch()

    def _columns_through_halves(self) -> Iterator[tuple[int, Value]]:
        """Moves each fp8 code into a float16, two columns at a time, and lets the processor widen those."""
        isa = self.weights.isa
        rows = LANES // isa.pieces
        order = [*range(0, 2 * rows, 2), *range(1, 2 * rows, 2)]

        def widened(codes: Value) -> list[Value]:
            if self.weights.format.kind == "float8_e4m3fn":
                codes >>= 1
                # This clears the sign's copy in the exponent's top bit, but the code of NaN carries and sets it.
                codes ^= codes + 0x80 & 0x4000
            return codes.view(np.float16).astype(np.float32).split(2)

        for step, columns in enumerate(step_columns(8).tolist()):
            # Shuffles across registers take twice the instructions.
            pieces = [piece.shuffle(order) for piece in self.codes(step).view(np.int16).split(isa.pieces)]
            for byte in range(2):
                values = zip(*(widened(pairs & ~0xFF if byte else pairs << 8) for pairs in pieces), strict=True)
                yield from zip(columns[byte::2], map(concatenate, values), strict=True)

    def _load(self, source: Pointer) -> Value:
        return source.load(LANES) if self.lane is None else (source + self.lane).load().splat(LANES)
