"""Tiled attention on 16-bit integers, which processors multiply twice as fast as floats.

Each query, key and value is scaled to the same length, and each query's weights to that sum, so no total can overflow.
A result is about as exact as a float16.
"""

import numpy as np

from jquant_kernels.cpu.attention.problem import CacheBuffer, Problem
from jquant_kernels.cpu.attention.tiled import SLOTS, Tile, TiledAttention
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES, Grid
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.tiles import load_vectors, reduce_each, store_vectors
from jquant_kernels.cpu.codegen.values import Value, add_all, ceil_div, intrinsic, maximum, multiply_add
from jquant_kernels.cpu.codegen.vectors import round_to_pairs, zeros

# Short of the largest int16 by more than float32 sums can be off.
_LENGTH = 32_760
# Keeps the inverse of a scale finite.
_SMALLEST_SCALE = 2.0**-70


class _RoundedTile(Tile):
    """A word holds two features that lie `LANES` apart, or, for values and weights, two neighbouring slots."""

    exp_terms = 4

    def __init__(self, problem: Problem, vectors: int, key_head: Value, first_query: Value) -> None:
        super().__init__(problem, vectors, key_head, first_query)
        self.words = self.head_dim // 2
        self.query_words, self.weight_words = (
            stack(np.int32, self.words * self.size),
            stack(np.int32, SLOTS // 2 * self.size),
        )
        self.row_words = stack(np.int32, SLOTS * self.words)
        self.query_scales, self.weight_scales = (stack(np.float32, self.size) for _ in range(2))
        self.row_scales, self.row_factors = (stack(np.float32, SLOTS) for _ in range(2))

    def _read_queries(self) -> None:
        super()._read_queries()
        for lane in loop(0, self.in_use, LANES):
            squares = Variable(zeros())
            for at in loop(0, self.head_dim):
                features = (self.queries + at * self.size + lane).load(LANES)
                squares.value = multiply_add(features, features, squares.value)
            factor = _keep_scale(intrinsic("sqrt", squares.value, squares.value), self.query_scales + lane)
            for word in loop(0, self.words):
                source = self.queries + (word + word // LANES * LANES) * self.size + lane
                low, high = ((source + apart * self.size).load(LANES) for apart in (0, LANES))
                (self.query_words + word * self.size + lane).store(round_to_pairs(low, factor, high, factor))

    def _widen(self, buffer: CacheBuffer, first: Value, count: Value) -> None:
        super()._widen(buffer, first, count)
        squares = stack(np.float32, LANES * LANES)
        for start in loop(0, count, LANES):
            for index in loop(0, LANES):
                (squares + index * LANES).store(add_all([part * part for part in self._row(start + index)]))
            totals = reduce_each(load_vectors(squares, LANES))
            (self.row_factors + start).store(_keep_scale(intrinsic("sqrt", totals, totals), self.row_scales + start))

    def _multiply_keys(self, count: Value) -> None:
        for slot in loop(0, count):
            parts, factor = self._row(slot), (self.row_factors + slot).load()
            pairs = zip(parts[::2], parts[1::2], strict=True)
            store_vectors(
                self.row_words + slot * self.words, (round_to_pairs(low, factor, high, factor) for low, high in pairs)
            )
        super()._multiply_keys(count)

    def _scores(self, start: Value, lane: Value) -> Grid:
        sums = self._product(self.words, self.row_words + start * self.words, (self.words, 1), self.query_words + lane)
        rows = enumerate(self._scaled(sums, self.query_scales + lane))
        return [[each * (self.row_scales + start + row).load() for each in products] for row, products in rows]

    def _mix_values(self, count: Value) -> None:
        for slot in loop(0, count, 2):
            first, second = ((self.row_factors + slot + at).load() for at in range(2))
            pairs = zip(self._row(slot), self._row(slot + 1), strict=True)
            store_vectors(
                self.row_words + slot * self.words, (round_to_pairs(low, first, high, second) for low, high in pairs)
            )
        for lane in loop(0, self.in_use, LANES):
            self._round_weights(lane, count)
        super()._mix_values(count)

    def _round_weights(self, lane: Value, count: Value) -> None:
        """Each takes on its value's scale. A last slot that has no partner is paired with zero."""
        total = Variable(zeros())
        for slot in loop(0, count):
            weights = self.weights + slot * self.size + lane
            weights.store(scaled := weights.load(LANES) * (self.row_scales + slot).load())
            total.value += scaled
        (self.weights + count * self.size + lane).store(zeros())
        factor = _keep_scale(total.value, self.weight_scales + lane)
        for pair in loop(0, ceil_div(count, 2)):
            low, high = ((self.weights + (2 * pair + at) * self.size + lane).load(LANES) for at in range(2))
            (self.weight_words + pair * self.size + lane).store(round_to_pairs(low, factor, high, factor))

    def _mixture(self, start: Value, lane: Value, count: Value) -> Grid:
        sums = self._product(ceil_div(count, 2), self.row_words + start, (1, self.head_dim), self.weight_words + lane)
        return self._scaled(sums, self.weight_scales + lane)

    def _row(self, slot: Value) -> list[Value]:
        return load_vectors(self.rows + slot * self.padded_dim, self.problem.kernel.vectors)

    def _scaled(self, sums: Grid, scales: Pointer) -> Grid:
        factors = load_vectors(scales, self.width)
        return [[each.astype(np.float32) * factor for each, factor in zip(row, factors, strict=True)] for row in sums]


def _keep_scale(length: Value, target: Pointer) -> Value:
    """Stores what one step of the integers is worth, and gives its inverse."""
    target.store(scale := maximum(_SMALLEST_SCALE, length * (1 / _LENGTH)))
    return 1 / scale


class RoundedAttention(TiledAttention):
    """For heads of a whole number of `2 * LANES` features."""

    tile = _RoundedTile
