"""The activations of a product: as they arrive, and rounded to integers block by block."""

import dataclasses

import numpy as np

from jquant_kernels.cpu.bands import Bands
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, spilled, stack
from jquant_kernels.cpu.codegen.tiles import load_vectors, reduce_each
from jquant_kernels.cpu.codegen.values import Value, add_all, ceil_div, constant, maximum, minimum, multiply_add
from jquant_kernels.cpu.codegen.vectors import round_to_int
from jquant_kernels.cpu.layout import BLOCK, STEPS, step_columns
from jquant_kernels.cpu.rowwise import activated
from jquant_kernels.rowwise import Nonlinearity

_BLOCKS_ROUNDED_PER_TASK = 512
# Keeps the inverse of a scale finite, and gives a code of 0 to inputs so small that `_extents` loses them.
_SMALLEST_MAGNITUDE = 2.0**-100
_LARGEST_MULTIPLIER = 256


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


@dataclasses.dataclass(frozen=True)
class Coding:
    """Inputs as integers of `dtype`. With a `run`, those of each 16-bit sum have a multiplier; see `dot_products`."""

    dtype: np.dtype
    run: int | None = None

    @property
    def record(self) -> np.dtype:
        """A block of one row, ready for integer products.

        `codes` are in the order of the steps, `start` undoes the offset of the weight bytes, and `mean` is that of the
        scaled codes, for formats with zeros.
        """
        multipliers = 2 * STEPS // self.run if self.run else 0
        words = [("codes", self.dtype, BLOCK), ("multipliers", np.int16, (multipliers,))]
        return np.dtype([*words, ("start", np.int32), ("scale", np.float32), ("mean", np.float32)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rounding:
    """Turns `rows` into records, for weights of `bits` whose bytes are `offset` too large.

    Attributes:
        row_scale: that of each row, if they arrive as int8.
    """

    rows: Rows
    row_scale: Pointer | None
    coding: Coding
    bits: int
    offset: int

    def emit(self, frame: Frame) -> Pointer:
        """Gives the blocks, `[bands, blocks, height]`."""
        rows, record = self.rows, self.coding.record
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
        return list((columns if self.coding.dtype == np.int8 else columns[:, [0, 2, 1, 3]]).ravel().tolist())

    @property
    def _limit(self) -> float:
        """A block's largest extent, in units of its scale."""
        return np.iinfo(self.coding.dtype).max

    def _extents(self, block: Value) -> Value:
        return abs(block)

    def _store_codes(self, target: Pointer, scaled: Value, extents: Value) -> Value:
        """Takes a block and its extents in units of its scale, and gives the whole numbers that it became."""
        codes = round_to_int(scaled)
        target["codes"].store(codes.astype(self.coding.dtype).shuffle(self._order))
        return codes

    def _round_blocks(self, number: Value, first: Value, targets: Pointer) -> None:
        """Takes up to `LANES` blocks of a row in short passes, and reduces them all at once in between."""
        rows, row_scale = self.rows, self.row_scale
        count = minimum(LANES, rows.blocks - first)
        values, extents = (stack(rows.data.dtype, LANES * BLOCK) for _ in range(2))
        halves = stack(np.int32, LANES * LANES)
        halves.clear(LANES * LANES)
        for index in loop(0, count):
            block = rows.block(number, first + index)
            (values + index * BLOCK).store(block)
            if row_scale is None:
                (extents + index * BLOCK).store(own := self._extents(block))
                # As integers, NaN is the largest magnitude. The scale is then not finite, and neither is any product.
                (halves + index * LANES).store(maximum(*own.view(np.int32).split(2)))
        if row_scale is None:
            largest = maximum(_SMALLEST_MAGNITUDE, reduce_each(load_vectors(halves, LANES), maximum).view(np.float32))
            scales, factors = largest * (1 / self._limit), spilled(self._limit / largest)
        else:
            scales = (row_scale + number).load().splat(LANES)
        for index in loop(0, count):
            block, target = (values + index * BLOCK).load(BLOCK), targets + index * rows.height
            if row_scale is None:
                factor = (factors + index).load()
                codes = self._store_codes(target, block * factor, (extents + index * BLOCK).load(BLOCK) * factor)
            else:
                codes = block.astype(np.int32)
                target["codes"].store(block.shuffle(self._order))
            (halves + index * LANES).store(add_all(codes.split(2)))
        totals = reduce_each(load_vectors(halves, LANES))
        # A sum could overflow where no input does.
        means = totals.astype(np.float32) * (1 / BLOCK) * scales
        fields = {"start": totals * -self.offset, "scale": scales, "mean": means}
        sources = {name: spilled(lanes) for name, lanes in fields.items()}
        for index in loop(0, count):
            for name, source in sources.items():
                (targets + index * rows.height)[name].store((source + index).load())


class RunRounding(Rounding):
    """The inputs of one 16-bit sum get a step of their own, a whole multiple of the block's scale.

    It keeps their positive codes, and their negative ones, within 128 together, so that any weight bytes fit. Each step
    follows its own few inputs, which makes up for the room that this takes.
    """

    @property
    def _run(self) -> int:
        assert self.coding.run is not None
        return self.coding.run

    @property
    def _room(self) -> float:
        """The extent that one step holds. Rounding adds up to a half to each code."""
        return (128 - self._run) / (2 * self._run)

    @property
    def _limit(self) -> float:
        return self._room * _LARGEST_MULTIPLIER

    def _extents(self, block: Value) -> Value:
        """In the order of the steps: the larger of each sum's two signs, over its size, which keeps it finite."""
        total = block.shuffle(self._order) * (0.25 / self._run)
        size = abs(total)
        for distance in (1, 4, 8, 16)[: self._run.bit_length()]:
            total, size = (each + each.shuffle([lane ^ distance for lane in range(BLOCK)]) for each in (total, size))
        # Adding may give a NaN either sign.
        return abs(abs(total) + size)

    def _store_codes(self, target: Pointer, scaled: Value, extents: Value) -> Value:
        # Upwards, and to 1 from 0.
        multipliers = minimum(round_to_int(multiply_add(extents, 1 / self._room, 0.51)), _LARGEST_MULTIPLIER)
        codes = round_to_int(scaled.shuffle(self._order) / multipliers.astype(np.float32))
        target["codes"].store(codes.astype(np.int8))
        firsts = [lane + half for lane in range(0, BLOCK, 4 * self._run) for half in (0, 2)]
        target["multipliers"].store(multipliers.shuffle(firsts).astype(np.int16))
        return codes * multipliers
