"""The float32 building blocks that plain matmuls and attention share."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES, Grid
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.values import Value, constant, multiply_add


class Sums:
    """A grid of vectors that a loop adds to, starting from zero."""

    def __init__(self, height: int, width: int, dtype: DTypeLike = np.float32) -> None:
        self._grid = [[Variable(constant(0, dtype, LANES)) for _ in range(width)] for _ in range(height)]

    @property
    def values(self) -> Grid:
        return [[cell.value for cell in row] for row in self._grid]

    @values.setter
    def values(self, grid: Grid) -> None:
        for cells, row in zip(self._grid, grid, strict=True):
            for cell, value in zip(cells, row, strict=True):
                cell.value = value

    def add_products(
        self, left: Iterable[Value], right: Sequence[Value], step: Callable[..., Value] = multiply_add
    ) -> None:
        """Adds `left[row] * right[column]` to each cell."""
        for cells, factor in zip(self._grid, left, strict=True):
            for cell, other in zip(cells, right, strict=True):
                cell.value = step(factor, other, cell.value)

    def spill(self) -> Pointer:
        """Puts the vectors on the stack, where a loop can index them."""
        vectors = [vector for row in self.values for vector in row]
        room = stack(np.float32, len(vectors) * LANES)
        store_vectors(room, vectors)
        return room


class StoredSums(Sums):
    """Sums that stay on the stack. Where they do not fit in registers, LLVM's own spills copy them twice."""

    def __init__(self, height: int, width: int) -> None:
        self._height, self._width, self._room = height, width, stack(np.float32, height * width * LANES)
        self._room.clear(height * width * LANES)

    @property
    def values(self) -> Grid:
        self._room.pin()
        return [load_vectors(self._room + row * self._width * LANES, self._width) for row in range(self._height)]

    @values.setter
    def values(self, grid: Grid) -> None:
        store_vectors(self._room, (value for row in grid for value in row))

    def spill(self) -> Pointer:
        return self._room


def load_vectors(source: Pointer, count: int) -> list[Value]:
    return [(source + at * LANES).load(LANES) for at in range(count)]


def store_vectors(target: Pointer, vectors: Iterable[Value], stride: int = LANES) -> None:
    for at, vector in enumerate(vectors):
        (target + at * stride).store(vector)


def transposing(target: Pointer, stride: int) -> Iterator[tuple[Value, Pointer]]:
    """Loops over `LANES` rows, giving the place to store each, and then writes their columns `stride` apart."""
    square = stack(np.float32, LANES * LANES)
    for row in loop(0, LANES):
        yield row, square + row * LANES
    rows = load_vectors(square, LANES)
    # Swaps ever smaller corners, which takes few shuffles across registers where a vector is several.
    for size in (8, 4, 2, 1):
        low = [lane + (LANES - size) * bool(lane & size) for lane in range(LANES)]
        for at in (at for at in range(LANES) if not at & size):
            first, second = rows[at], rows[at + size]
            rows[at], rows[at + size] = (first.shuffle([lane + by for lane in low], second) for by in (0, size))
    store_vectors(target, rows, stride)


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """One vector with the sum, or another reduction, of each of `LANES` vectors."""
    distance = 1
    while len(vectors) > 1:
        # Lanes that have this bit set go on with the second vector of each pair, and the others with the first.
        own = [lane + LANES * bool(lane & distance) for lane in range(LANES)]
        partner = [lane ^ distance for lane in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(first.shuffle(own, second), first.shuffle(partner, second)) for first, second in pairs]
        distance *= 2
    return vectors[0]
