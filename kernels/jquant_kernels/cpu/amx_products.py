"""Multiplies many rows by a packed matrix, in bfloat16 on the matrix unit.

Integer tiles would have to stop after every block for its scales. So a piece of the matrix is widened with its scales,
once for all the rows, and the sums stay in their tiles. Rows lie as `[bands, blocks, SIDE, BLOCK]`.
"""

from collections.abc import Callable, Iterator

import numpy as np

from jquant_kernels.cpu.bands import Bands
from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.amx import SIDE, TILE
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.values import Value, ceil_div, constant, maximum, minimum, multiply_add
from jquant_kernels.cpu.layout import BLOCK, step_columns
from jquant_kernels.cpu.rows import Rows
from jquant_kernels.cpu.rowwise import each_row
from jquant_kernels.cpu.weights import Block, Weights

BYTES_PER_BLOCK = 2 * BLOCK
# The blocks of a strip that are widened at a time, which then stay in the first-level cache.
_DEPTH = 16
# The rows that go by each strip stay in the second-level cache.
_CHUNK_BYTES, _FEWEST_BANDS, _MOST_BANDS = 1 << 20, 4, 16
# Widening takes about as long as this many bands' products.
_WIDENING_BANDS = 2
# A tile cannot be loaded until its stores have reached the cache, this many blocks later.
_LAG = 2
# Raises a weight by about half of a bfloat16's last bit, so that cutting off the rest rounds it.
_ROUNDING = 1 + 0.36 * 2**-7

# Takes a band, a strip, the band's sums `[SIDE, SIDE]`, and the first and the end of the rows to write.
type Write = Callable[[Value, Value, Pointer, tuple[Value, Value]], None]


def longest_chunk(blocks: Value) -> Value:
    return minimum(maximum(_CHUNK_BYTES // (blocks * (SIDE * BYTES_PER_BLOCK)), _FEWEST_BANDS), _MOST_BANDS)


def row_tiles(frame: Frame, name: str, bands: Bands, blocks: Value) -> Pointer:
    """The call's next result, as room for rows."""
    return frame.result(name, np.uint8, bands.room, blocks, SIDE, BYTES_PER_BLOCK)[0].view(np.uint16)


def round_rows(frame: Frame, rows: Rows) -> Pointer:
    """What fills up a last band stays as it is: its sums are never read."""
    rounded = row_tiles(frame, "scratch", rows.bands, rows.blocks)

    @each_row(frame, rows.bands.count * SIDE, rows.blocks * BLOCK)
    def round_row(place: Value) -> None:
        band, row = divmod(place, SIDE)
        with when(row < rows.bands.size(band)):
            number, target = rows.bands.row(band, row), rounded + (band * rows.blocks * SIDE + row) * BLOCK
            for index in loop(0, rows.blocks):
                (target + index * (2 * TILE)).store(amx.to_bfloat16(rows.block(number, index)))

    return rounded


def multiply(frame: Frame, weights: Weights, bands: Bands, rows: Pointer, write: Write, *, gated: bool = False) -> None:
    """A strip is two neighbouring panels, or if `gated`, one from each half of the matrix."""
    strips = ceil_div(weights.panels, 2)

    @frame.parallel(bands.chunks * strips, None if gated else weights.stream())
    def multiply_strip(task: Value) -> None:
        expert, first_band, end_band = bands.chunk(task // strips)
        first = task % strips * (1 if gated else 2)
        panels = [first, first + strips] if gated else weights.strip(expert, first, 2)
        strip = _Strip(weights, panels, 1 if gated else 2, end_band - first_band)
        sums = stack(np.float32, _MOST_BANDS * SIDE * SIDE)
        depth = ceil_div(weights.blocks, ceil_div(weights.blocks, _DEPTH))
        with amx.tiles():
            for start in loop(0, weights.blocks, depth):
                end = minimum(start + depth, weights.blocks)
                is_last, rows_per_step = end.equals(weights.blocks), ceil_div(constant(SIDE), end - start)
                for band in loop(first_band, end_band):
                    size, own, done = bands.size(band), sums + (band - first_band) * SIDE**2, Variable(0)
                    inputs = rows + (band * weights.blocks + start) * (2 * TILE)
                    with when(start.equals(0)):
                        amx.Square().clear()
                    with when(start > 0):
                        for square in _square_for(size):
                            square.load(own, SIDE)
                    # Beside the products, the vector unit widens for the first band, or writes the band before.
                    with when(band.equals(first_band)):
                        for step in strip.widen(start, end):
                            with when(step >= _LAG):
                                strip.add_products(inputs, size, done.value)
                                done.value += 1
                    for step in loop(done.value, end - start):
                        strip.add_products(inputs, size, step)
                        with when(is_last & (band > first_band) & ((row := step * rows_per_step) < SIDE)):
                            write(band - 1, first, own + -(SIDE**2), (row, minimum(row + rows_per_step, SIDE)))
                    for square in _square_for(size):
                        square.store(own, SIDE)
        write(
            end_band - 1, first, sums + (end_band - 1 - first_band) * SIDE**2, (constant(0), bands.size(end_band - 1))
        )


class _Strip:
    """Two panels that `band_count` bands go by. Those `stride` further on are fetched evenly in that time."""

    def __init__(self, weights: Weights, panels: list[Value], stride: int, band_count: Value) -> None:
        self._weights, self._panels, self._stride = weights, panels, stride
        self._widened = stack(np.uint16, _DEPTH * 2 * TILE)
        self._pace = ceil_div(constant(weights.format.bits * LANES), band_count + _WIDENING_BANDS)
        self._due, self._fetched = Variable(0), Variable(0)

    def widen(self, start: Value, end: Value) -> Iterator[Value]:
        """Loops over these blocks, giving the number of each step before it is taken."""
        for index, blocks in self._weights.walk(self._panels, span=(start, end)):
            yield index - start
            for at, block in enumerate(blocks):
                _widen(block, self._widened + ((index - start) * 2 + at) * TILE)
                block.prefetch_scales(self._weights.groups * self._stride)
            self._fetch(_WIDENING_BANDS)

    def add_products(self, inputs: Pointer, rows: Value, step: Value) -> None:
        for square in _square_for(rows):
            square.add_products(inputs + step * (2 * TILE), self._widened + step * (2 * TILE), left_once=True)
        self._fetch(1)

    def _fetch(self, turns: int) -> None:
        words_per_panel = self._weights.blocks * (self._weights.format.bits * LANES)
        self._due.value += self._pace * turns
        for word in loop(self._fetched.value, self._due.value, LANES):
            for panel in self._panels:
                (self._weights.codes + (panel + self._stride) * words_per_panel + word).prefetch()
            self._fetched.value += LANES


def _square_for(rows: Value) -> Iterator[amx.Square]:
    """Branches on whether so many rows reach the second half."""
    with when(rows > amx.ROWS):
        yield amx.Square(2)
    with when(rows <= amx.ROWS):
        yield amx.Square(1)


def _widen(block: Block, tile: Pointer) -> None:
    """Each row of the tile gets the upper halves of two neighbouring columns."""
    ready: dict[int, Value] = {}
    for column, values in _columns(block):
        ready[column] = values
        if column ^ 1 in ready:
            (tile + column // 2 * BLOCK).store(amx.upper_halves(ready[column & ~1], ready[column | 1]))


def _columns(block: Block) -> Iterator[tuple[int, Value]]:
    """Each column's number and weights, times `_ROUNDING`."""
    encoding = block.weights.encoding
    if encoding.format.kind != "int":
        factor = block.factor() * _ROUNDING
        yield from ((column, values * factor) for column, values in block.columns())
        return
    # In the second byte of 2 ** 15 a code is already a float, and one operation scales it and takes that base away.
    # That leaves up to 1/256 of a code's step, or nothing at all for 8 bits without zeros, given a scale of 15 bits.
    base = constant(2**15, np.float32, LANES)
    scale = ((block.scale() * _ROUNDING).view(np.uint32) & 0xFFFFFE00).view(np.float32)
    if encoding.format.zero == "shift":
        addend = multiply_add(base, scale, block.zero() * _ROUNDING) * -1
    else:
        addend = (base + (block.zero() if encoding.format.zero else encoding.midpoint)) * -1 * scale
    for step, columns in enumerate(step_columns(encoding.format.bits).tolist()):
        codes = block.codes(step)
        for byte, column in enumerate(columns):
            if byte == 1:
                # The shuffle unit is the busiest.
                based = (codes & 0xFF00 | base.view(np.uint32)).view(np.float32)
            else:
                based = amx.move_bytes(base, codes, {1: byte})
            yield column, multiply_add(based, scale, addend)
