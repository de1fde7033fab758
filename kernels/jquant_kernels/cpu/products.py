"""The two ways to multiply a tile of rows by a block of weights: in float32, or in integers."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.pointers import Cursor, Pointer, stack
from jquant_kernels.cpu.codegen.tiles import Sums
from jquant_kernels.cpu.codegen.values import Value, constant, multiply_add, where
from jquant_kernels.cpu.codegen.vectors import largest_magnitude, round_to_int, zeros
from jquant_kernels.cpu.layout import BLOCK, STEPS
from jquant_kernels.cpu.rows import Coding, Rounding, Rows, RunRounding
from jquant_kernels.cpu.weights import Block, Weights
from jquant_kernels.qarray import TABLE_SIZE

_LARGEST_CODE = 127

# Takes a block's number, its part of each panel, and the totals `[row][panel]` to add to.
type Accumulate = Callable[[Value, Sequence[Block], Sums], None]


class FloatProducts:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.factor = constant(1, np.float32)

    def band(self, band: Value, height: int) -> Accumulate:
        starts = [self.rows.start(self.rows.bands.row(band, row)) for row in range(height)]

        def accumulate(index: Value, blocks: Sequence[Block], totals: Sums) -> None:
            inputs = [start + index * BLOCK for start in starts]
            sums = [[zeros() for _ in blocks] for _ in inputs]
            for columns in zip(*(block.columns() for block in blocks), strict=True):
                for row, row_sums in zip(inputs, sums, strict=True):
                    for at, (column, values) in enumerate(columns):
                        row_sums[at] = multiply_add(values, (row + column).load(), row_sums[at])
            totals.values = [
                [multiply_add(sums[row][at], block.factor(), old[at]) for at, block in enumerate(blocks)]
                for row, old in enumerate(totals.values)
            ]

        return accumulate


class IntegerProducts:
    """Rounds float32 rows block by block, or takes int8 rows with their `row_scale`.

    Attributes:
        factor: what the totals must still be multiplied by.
    """

    def __init__(self, frame: Frame, rows: Rows, row_scale: Pointer | None, weights: Weights, coding: Coding) -> None:
        self.rows, self.weights, self.isa, self.coding = rows, weights, weights.isa, coding
        self.factor = constant(1, np.float32)
        self.table: Pointer | None = None
        self.bits = weights.format.bits if weights.table is None else 8
        # Flipping the top bit turns a byte of 128 more than the value into a signed one.
        self.flip = 0x80 if self.isa.signed_weights and self.bits == 8 else 0
        offset = (weights.encoding.midpoint if weights.table is None else 0x80) - self.flip
        if weights.table is not None:
            self._round_table(weights.table.load(TABLE_SIZE), offset)
        kind = Rounding if coding.run is None else RunRounding
        self.rounded = kind(
            rows=rows, row_scale=row_scale, coding=coding, bits=weights.format.bits, offset=offset
        ).emit(frame)

    def band(self, band: Value, height: int) -> Accumulate:
        records = Cursor(self.rounded + band * self.rows.blocks * self.rows.height)
        products = self.isa.pair_products
        if self.coding.dtype == np.int8:
            products = functools.partial(self.isa.dot_products, bits=self.bits, run=self.coding.run)

        def accumulate(index: Value, blocks: Sequence[Block], totals: Sums) -> None:
            first = records.take(self.rows.height)
            inputs = [first + row for row in range(height)]
            sums = products(
                STEPS,
                lambda step: [self._bytes(block, step) for block in blocks],
                lambda word: [(row["codes"].view(np.int32) + word).load() for row in inputs],
                [row["start"].load() for row in inputs],
            )
            scales = [block.scale() for block in blocks]
            shifts = [self._shift(block, scale) for block, scale in zip(blocks, scales, strict=True)]

            def add(row: Pointer, products: Value, scale: Value, shift: Value | None, total: Value) -> Value:
                total = multiply_add(products.astype(np.float32), scale * row["scale"].load(), total)
                return total if shift is None else multiply_add(shift, row["mean"].load(), total)

            totals.values = [
                [add(row, *each) for each in zip(row_sums, scales, shifts, old, strict=True)]
                for row, row_sums, old in zip(inputs, sums, totals.values, strict=True)
            ]

        return accumulate

    def _bytes(self, block: Block, step: int) -> Value:
        if self.table is None:
            return block.codes(step) ^ self.flip * 0x01010101
        return self.isa.lookup_bytes(self.table, block.codes(step).view(np.uint8)).view(np.uint32)

    def _shift(self, block: Block, scale: Value) -> Value | None:
        """What the weights of a block's row gain together after scaling."""
        if self.weights.format.zero is None:
            return None
        return block.zero() * (scale * -BLOCK if self.weights.format.zero == "point" else -BLOCK)

    def _round_table(self, entries: Value, offset: int) -> None:
        """Whole numbers that fit a byte stay exact; any other table is scaled to fill one."""
        largest = largest_magnitude(entries)
        is_exact = round_to_int(entries).astype(np.float32).equals(entries).all() & (largest <= _LARGEST_CODE)
        self.factor = where(is_exact, 1, largest / _LARGEST_CODE)
        self.table = stack(np.uint8, TABLE_SIZE)
        self.table.store((round_to_int(entries / self.factor) + offset).astype(np.uint8))
