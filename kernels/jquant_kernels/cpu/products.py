"""The two ways to multiply a tile of rows by a block of weights: in float32, or in integers."""

from collections.abc import Callable, Sequence

import numpy as np

from jquant_kernels.cpu.bands import Bands
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES, Grid
from jquant_kernels.cpu.codegen.pointers import Pointer, spilled, stack
from jquant_kernels.cpu.codegen.tiles import load_vectors, reduce_each
from jquant_kernels.cpu.codegen.values import Value, add_all, ceil_div, constant, maximum, minimum, multiply_add, where
from jquant_kernels.cpu.codegen.vectors import largest_magnitude, round_to_int, zeros
from jquant_kernels.cpu.layout import BLOCK, STEPS, step_columns
from jquant_kernels.cpu.rowwise import activated
from jquant_kernels.cpu.weights import Block, Weights
from jquant_kernels.qarray import TABLE_SIZE
from jquant_kernels.rowwise import Nonlinearity

# A block of one row of activations, ready for integer products. `codes` are in the order of the steps, `start` undoes
# the offset of the weight bytes, and `sum` is that of the scaled codes, for formats with zeros.
ROUNDED_BLOCK = np.dtype([("codes", np.int8, BLOCK), ("start", np.int32), ("scale", np.float32), ("sum", np.float32)])
_LARGEST_CODE = 127
# Keeps the inverse of a scale finite.
_SMALLEST_MAGNITUDE = 2.0**-119
_BLOCKS_ROUNDED_PER_TASK = 512
# Sums that are in progress at once, to hide the latency of adding to them.
_CHAINS = 4

# Takes a block's number, its part of each panel, and the totals `[row][panel]`; gives the new totals.
type Accumulate = Callable[[Value, Sequence[Block], Grid], Grid]


class Rows:
    """Activations `[M, blocks * BLOCK]`, after any `nonlinearity`, taken a band at a time."""

    def __init__(self, data: Pointer, blocks: Value, bands: Bands, nonlinearity: Nonlinearity | None) -> None:
        self.nonlinearity = nonlinearity or Nonlinearity("identity")
        self.data, self.blocks, self.bands, self.height = data, blocks, bands, bands.height

    def start(self, number: Value) -> Pointer:
        return self.data + number * self.blocks * (BLOCK * self.nonlinearity.parts)

    def block(self, number: Value, index: Value) -> Value:
        places = (self.start(number) + (index + self.blocks * part) * BLOCK for part in range(self.nonlinearity.parts))
        return activated(self.nonlinearity, [place.load(BLOCK) for place in places])


class FloatProducts:
    bytes_per_block = 4 * BLOCK

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.factor = constant(1, np.float32)

    def band(self, band: Value) -> Accumulate:
        starts = [self.rows.start(self.rows.bands.row(band, row)) for row in range(self.rows.height)]

        def accumulate(index: Value, blocks: Sequence[Block], totals: Grid) -> Grid:
            inputs = [start + index * BLOCK for start in starts]
            chains = max(1, _CHAINS // (len(inputs) * len(blocks)))
            sums = [[[zeros()] * chains for _ in blocks] for _ in inputs]
            for turn, columns in enumerate(zip(*(block.columns() for block in blocks), strict=True)):
                for row, row_sums in zip(inputs, sums, strict=True):
                    for (column, values), chain in zip(columns, row_sums, strict=True):
                        chain[turn % chains] = multiply_add(values, (row + column).load(), chain[turn % chains])
            return [
                [multiply_add(add_all(sums[row][at]), block.factor(), old[at]) for at, block in enumerate(blocks)]
                for row, old in enumerate(totals)
            ]

        return accumulate


class IntegerProducts:
    """Rounds float32 rows to int8 block by block, or takes int8 rows with their `row_scale`.

    Attributes:
        factor: what the totals must still be multiplied by.
    """

    bytes_per_block = ROUNDED_BLOCK.itemsize

    def __init__(self, frame: Frame, rows: Rows, row_scale: Pointer | None, weights: Weights) -> None:
        self.rows, self.weights, self.isa = rows, weights, weights.isa
        shape = (rows.bands.room, rows.blocks, rows.height, ROUNDED_BLOCK.itemsize)
        self.rounded = frame.result("scratch", np.uint8, *shape)[0].view(ROUNDED_BLOCK)
        self.factor = constant(1, np.float32)
        self.table: Pointer | None = None
        self.bits = weights.format.bits if weights.table is None else 8
        # Flipping the top bit turns a byte of 128 more than the value into a signed one.
        self.flip = 0x80 if self.isa.signed_weights and self.bits == 8 else 0
        self.offset = (weights.encoding.midpoint if weights.table is None else 0x80) - self.flip
        if weights.table is not None:
            self._round_table(weights.table.load(TABLE_SIZE))
        self._round_rows(frame, row_scale)

    def band(self, band: Value) -> Accumulate:
        first = self._band_start(band)

        def accumulate(index: Value, blocks: Sequence[Block], totals: Grid) -> Grid:
            inputs = [first + index * self.rows.height + row for row in range(self.rows.height)]
            sums = self.isa.dot_products(
                STEPS,
                lambda step: [self._bytes(block, step) for block in blocks],
                lambda step: [(row["codes"].view(np.int32) + step).load() for row in inputs],
                [row["start"].load() for row in inputs],
                self.bits,
            )
            scales = [block.scale() for block in blocks]
            shifts = [self._shift(block, scale) for block, scale in zip(blocks, scales, strict=True)]

            def add(row: Pointer, products: Value, scale: Value, shift: Value | None, total: Value) -> Value:
                total = multiply_add(products.astype(np.float32), scale * row["scale"].load(), total)
                return total if shift is None else multiply_add(shift, row["sum"].load(), total)

            return [
                [add(row, *each) for each in zip(row_sums, scales, shifts, old, strict=True)]
                for row, row_sums, old in zip(inputs, sums, totals, strict=True)
            ]

        return accumulate

    def _bytes(self, block: Block, step: int) -> Value:
        if self.table is None:
            return block.codes(step) ^ self.flip * 0x01010101
        return self.isa.lookup_bytes(self.table, block.codes(step).view(np.uint8)).view(np.uint32)

    def _shift(self, block: Block, scale: Value) -> Value | None:
        """What every weight of the block gains after scaling."""
        if self.weights.format.zero is None:
            return None
        return block.zero() * (scale * -1 if self.weights.format.zero == "point" else -1)

    def _band_start(self, band: Value) -> Pointer:
        return self.rounded + band * self.rows.blocks * self.rows.height

    def _round_table(self, entries: Value) -> None:
        """Whole numbers that fit a byte stay exact; any other table is scaled to fill one."""
        largest = largest_magnitude(entries)
        is_exact = round_to_int(entries).astype(np.float32).equals(entries).all() & (largest <= _LARGEST_CODE)
        self.factor = where(is_exact, 1, largest / _LARGEST_CODE)
        self.table = stack(np.uint8, TABLE_SIZE)
        self.table.store((round_to_int(entries / self.factor) + self.offset).astype(np.uint8))

    def _round_rows(self, frame: Frame, row_scale: Pointer | None) -> None:
        rows = self.rows
        bands_per_task = ceil_div(constant(_BLOCKS_ROUNDED_PER_TASK), rows.blocks * rows.height)

        @frame.parallel(ceil_div(rows.bands.count, bands_per_task))
        def round_bands(task: Value) -> None:
            for band in loop(task * bands_per_task, minimum((task + 1) * bands_per_task, rows.bands.count)):
                for row in loop(0, rows.height):
                    number = rows.bands.row(band, row)
                    targets = self._band_start(band) + row
                    for first in loop(0, rows.blocks, LANES):
                        self._round_blocks(number, first, targets + first * rows.height, row_scale)

    def _round_blocks(self, number: Value, first: Value, targets: Pointer, row_scale: Pointer | None) -> None:
        """Takes up to `LANES` blocks of a row in short passes, and reduces them all at once in between."""
        rows, order = self.rows, step_columns(self.weights.format.bits).ravel().tolist()
        count = minimum(LANES, rows.blocks - first)
        values, halves = stack(rows.data.dtype, LANES * BLOCK), stack(np.int32, LANES * LANES)
        halves.clear(LANES * LANES)
        for index in loop(0, count):
            block = rows.block(number, first + index)
            (values + index * BLOCK).store(block)
            if row_scale is None:
                # As integers, NaN is the largest magnitude. The scale is then not finite, and neither is any product.
                (halves + index * LANES).store(maximum(*abs(block).view(np.int32).split(2)))
        if row_scale is None:
            largest = reduce_each(load_vectors(halves, LANES), maximum).view(np.float32)
            scales, factors = (
                largest * (1 / _LARGEST_CODE),
                spilled(_LARGEST_CODE / maximum(_SMALLEST_MAGNITUDE, largest)),
            )
        else:
            scales = (row_scale + number).load().splat(LANES)
        for index in loop(0, count):
            block = (values + index * BLOCK).load(BLOCK)
            codes = round_to_int(block * (factors + index).load()) if row_scale is None else block.astype(np.int32)
            (targets + index * rows.height)["codes"].store(codes.astype(np.int8).shuffle(order))
            (halves + index * LANES).store(add_all(codes.split(2)))
        totals = reduce_each(load_vectors(halves, LANES))
        fields = {"start": totals * -self.offset, "scale": scales, "sum": totals.astype(np.float32) * scales}
        sources = {name: spilled(lanes) for name, lanes in fields.items()}
        for index in loop(0, count):
            for name, source in sources.items():
                (targets + index * rows.height)[name].store((source + index).load())
