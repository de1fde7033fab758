"""The activations of a product: as they arrive, and rounded to integers block by block."""

import dataclasses

import numpy as np

from jquant_kernels.cpu.bands import Bands
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, spilled, stack
from jquant_kernels.cpu.codegen.tiles import load_vectors, reduce_each
from jquant_kernels.cpu.codegen.values import Value, add_all, ceil_div, constant, maximum, minimum
from jquant_kernels.cpu.codegen.vectors import round_to_int
from jquant_kernels.cpu.layout import BLOCK, step_columns
from jquant_kernels.cpu.rowwise import activated
from jquant_kernels.rowwise import Nonlinearity

_BLOCKS_ROUNDED_PER_TASK = 512
# Keeps the inverse of a scale finite, and gives a code of 0 to inputs so small that `_extents` loses them.
_SMALLEST_MAGNITUDE = 2.0**-110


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


def rounded_block(dtype: np.dtype) -> np.dtype:
    """A block of one row, ready for integer products.

    `codes` are in the order of the steps, `start` undoes the offset of the weight bytes, and `sum` is that of the
    scaled codes, for formats with zeros.
    """
    return np.dtype([("codes", dtype, BLOCK), ("start", np.int32), ("scale", np.float32), ("sum", np.float32)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounding:
    """Turns `rows` into blocks of `dtype`, for weights of `bits` whose bytes are `offset` too large.

    Attributes:
        row_scale: that of each row, if they arrive as int8.
        run: if given, the steps whose products with any weights must fit 16 bits; see `dot_products`.
    """

    rows: Rows
    row_scale: Pointer | None
    dtype: np.dtype
    bits: int
    offset: int
    run: int | None

    def emit(self, frame: Frame) -> Pointer:
        """Gives the blocks, `[bands, blocks, height]`."""
        rows, record = self.rows, rounded_block(self.dtype)
        shape = (rows.bands.room, rows.blocks, rows.height, record.itemsize)
        rounded = frame.result("scratch", np.uint8, *shape)[0].view(record)
        bands_per_task = ceil_div(constant(_BLOCKS_ROUNDED_PER_TASK), rows.blocks * rows.height)

        @frame.parallel(ceil_div(rows.bands.count, bands_per_task))
        def round_bands(task: Value) -> None:
            for band in loop(task * bands_per_task, minimum((task + 1) * bands_per_task, rows.bands.count)):
                for row in loop(0, rows.height):
                    number = rows.bands.row(band, row)
                    for first in loop(0, rows.blocks, LANES):
                        self._round_blocks(number, first, rounded + (band * rows.blocks + first) * rows.height + row)

        return rounded

    @property
    def _order(self) -> list[int]:
        columns = step_columns(self.bits)
        return list((columns if self.dtype == np.int8 else columns[:, [0, 2, 1, 3]]).ravel().tolist())

    @property
    def _shrinking(self) -> float:
        """Keeps the sums of `_extents` finite."""
        return 1 if self.run is None else 0.5 / self.run

    def _extents(self, block: Value) -> Value:
        """The largest of these, without its `_shrinking`, becomes the largest code.

        In a run, that is the positive or the negative inputs of one 16-bit sum taken together. Rounding can add `run`
        to their 127, so it is safe with bytes up to 255 for one step, and up to 254 for two.
        """
        if self.run is None:
            return abs(block)
        total = block.shuffle(self._order) * (self._shrinking / 2)
        size = abs(total)
        for distance in (1, 4)[: self.run]:
            total, size = (each + each.shuffle([lane ^ distance for lane in range(BLOCK)]) for each in (total, size))
        # Adding may give a NaN either sign.
        return abs(abs(total) + size)

    def _round_blocks(self, number: Value, first: Value, targets: Pointer) -> None:
        """Takes up to `LANES` blocks of a row in short passes, and reduces them all at once in between."""
        rows, row_scale = self.rows, self.row_scale
        count = minimum(LANES, rows.blocks - first)
        values, halves = stack(rows.data.dtype, LANES * BLOCK), stack(np.int32, LANES * LANES)
        halves.clear(LANES * LANES)
        for index in loop(0, count):
            block = rows.block(number, first + index)
            (values + index * BLOCK).store(block)
            if row_scale is None:
                # As integers, NaN is the largest magnitude. The scale is then not finite, and neither is any product.
                (halves + index * LANES).store(maximum(*self._extents(block).view(np.int32).split(2)))
        if row_scale is None:
            largest = reduce_each(load_vectors(halves, LANES), maximum).view(np.float32)
            limit = np.iinfo(self.dtype).max * self._shrinking
            scales, factors = largest * (1 / limit), spilled(limit / maximum(_SMALLEST_MAGNITUDE, largest))
        else:
            scales = (row_scale + number).load().splat(LANES)
        for index in loop(0, count):
            block = (values + index * BLOCK).load(BLOCK)
            codes = round_to_int(block * (factors + index).load()) if row_scale is None else block.astype(np.int32)
            (targets + index * rows.height)["codes"].store(codes.astype(self.dtype).shuffle(self._order))
            (halves + index * LANES).store(add_all(codes.split(2)))
        totals = reduce_each(load_vectors(halves, LANES))
        fields = {"start": totals * -self.offset, "scale": scales, "sum": totals.astype(np.float32) * scales}
        sources = {name: spilled(lanes) for name, lanes in fields.items()}
        for index in loop(0, count):
            for name, source in sources.items():
                (targets + index * rows.height)[name].store((source + index).load())
