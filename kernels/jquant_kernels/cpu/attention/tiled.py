"""Attention for many queries, as in a prefill. Each lane is a query, so the softmax never looks across a vector."""

import dataclasses
from typing import ClassVar

import numpy as np

from jquant_kernels.cpu.attention.problem import Attention, CacheBuffer, Problem, lowest_scores, normalizer
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES, Grid
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.tiles import Sums, load_vectors, store_vectors, transposing
from jquant_kernels.cpu.codegen.values import Value, ceil_div, maximum, minimum, multiply_add
from jquant_kernels.cpu.codegen.vectors import FLOAT32_EXP_TERMS, exp, load_some, zeros

# Slots that are widened and scored at a time.
SLOTS = 64


class Tile:
    """In every array but `rows`, which holds widened keys or values, the last axis is the queries.

    A product takes `width` vectors of queries, and the tile has room for `size` queries, which share each widening.
    """

    exp_terms = FLOAT32_EXP_TERMS

    def __init__(self, problem: Problem, vectors: int, key_head: Value, first_query: Value) -> None:
        self.problem, self.key_head, self.first_query = problem, key_head, first_query
        self.height, self.width = problem.kernel.isa.float_tile[0], min(vectors, problem.kernel.isa.float_tile[1])
        self.head_dim, self.size = problem.kernel.head_dim, vectors * LANES
        self.padded_dim = problem.kernel.vectors * LANES
        self.count = minimum(self.size, problem.queries_per_head - first_query)
        self.in_use = ceil_div(self.count, self.width * LANES) * (self.width * LANES)
        self.queries, self.mixed = (stack(np.float32, self.padded_dim * self.size) for _ in range(2))
        self.weights = stack(np.float32, (SLOTS + 1) * self.size)
        # For one vector of queries. Masked in place, the scores would get a masked store, which is slow with AVX2.
        self.bias, self.scores = (stack(np.float32, SLOTS * LANES) for _ in range(2))
        self.firsts, self.ends = (stack(np.int32, self.size) for _ in range(2))
        self.largest, self.total, self.decay = (stack(np.float32, self.size) for _ in range(3))
        self.rows = stack(np.float32, SLOTS * self.padded_dim)
        # Where each query, and its row of the bias, lies in the operand.
        self.sources, self.bias_rows = (stack(np.int64, self.size) for _ in range(2))

    def attend(self) -> None:
        self._read_queries()
        # Packed queries bring their own spans, in any order.
        start = 0 - (0 - self.firsts.load(self.size)).max().astype(np.int64)
        end = self.ends.load(self.size).max().astype(np.int64)
        for first in loop(start, end, SLOTS):
            count = minimum(SLOTS, end - first)
            self._widen(self.problem.keys, first, count)
            self._multiply_keys(count)
            for lane in loop(0, self.in_use, LANES):
                self._exponentiate(lane, first, count)
            self._widen(self.problem.values, first, count)
            self._mix_values(count)
        self._write_results()

    def _read_queries(self) -> None:
        for number in loop(0, self.size):
            query = self.problem.query(self.key_head, self.first_query + number)
            (self.firsts + number).store(query.first.astype(np.int32))
            (self.ends + number).store(query.end.astype(np.int32))
            (self.sources + number).store(query.source.address)
            if query.bias is not None:
                (self.bias_rows + number).store(query.bias.address)
        for lane in loop(0, self.in_use, LANES):
            for start in loop(0, self.head_dim, LANES):
                for row, square in transposing(self.queries + start * self.size + lane, self.size):
                    source = (self.sources + lane + row).follow(np.float32) + start
                    square.store(load_some(source, self.head_dim - start) * self.problem.scale)
        self.mixed.clear(self.padded_dim * self.size)
        self.rows.clear(SLOTS * self.padded_dim)
        store_vectors(self.largest, [lowest_scores()] * (self.size // LANES))
        self.total.clear(self.size)

    def _widen(self, buffer: CacheBuffer, first: Value, count: Value) -> None:
        for index in loop(0, count):
            slot = self.key_head * self.problem.capacity + first + index
            buffer.prefetch(slot + SLOTS)
            store_vectors(self.rows + index * self.padded_dim, buffer.read(slot))

    def _multiply_keys(self, count: Value) -> None:
        for lane in loop(0, self.in_use, self.width * LANES):
            for start in loop(0, count, self.height):
                for row, products in enumerate(self._scores(start, lane)):
                    store_vectors(self.weights + (start + row) * self.size + lane, products)

    def _scores(self, start: Value, lane: Value) -> Grid:
        keys = self.rows + start * self.padded_dim
        return self._product(self.head_dim, keys, (self.padded_dim, 1), self.queries + lane)

    def _mixture(self, start: Value, lane: Value, count: Value) -> Grid:
        return self._product(count, self.rows + start, (1, self.padded_dim), self.weights + lane)

    def _product(self, depth: Value | int, left: Pointer, strides: tuple[int, int], right: Pointer) -> Grid:
        """`left` `[height, depth]` times `width` vectors of `right` `[depth, size]`: floats, or pairs of int16."""
        sums = Sums(self.height, self.width, left.dtype)
        step = multiply_add if left.dtype == np.float32 else self.problem.kernel.isa.multiply_add_pairs
        for at in loop(0, depth):
            column = ((left + (at * strides[1] + row * strides[0])).load() for row in range(self.height))
            sums.add_products(column, load_vectors(right + at * self.size, self.width), step)
        return sums.values

    def _exponentiate(self, lane: Value, first: Value, count: Value) -> None:
        """Turns the products of one vector of queries into weights, in place."""
        has_bias = self.problem.bias is not None
        if has_bias:
            for start in loop(0, count, LANES):
                for row, square in transposing(self.bias + start * LANES, LANES):
                    source = (self.bias_rows + lane + row).follow(np.float32) + first + start
                    square.store(load_some(source, count - start))

        firsts, ends, old_largest = ((array + lane).load(LANES) for array in (self.firsts, self.ends, self.largest))
        largest, total = Variable(old_largest), Variable(zeros())
        for index in loop(0, count):
            slot, weights = (first + index).astype(np.int32), self.weights + index * self.size + lane
            bias = (self.bias + index * LANES).load(LANES) if has_bias else None
            scores = self.problem.score(weights.load(LANES), bias, (firsts <= slot) & (ends > slot))
            (self.scores + index * LANES).store(scores)
            largest.value = maximum(scores, largest.value)
        for index in loop(0, count):
            powers = exp((self.scores + index * LANES).load(LANES) - largest.value, self.exp_terms)
            (self.weights + index * self.size + lane).store(powers)
            total.value += powers
        decay = exp(old_largest - largest.value)
        (self.decay + lane).store(decay)
        (self.largest + lane).store(largest.value)
        (self.total + lane).store(multiply_add((self.total + lane).load(LANES), decay, total.value))

    def _mix_values(self, count: Value) -> None:
        for lane in loop(0, self.in_use, self.width * LANES):
            for start in loop(0, self.head_dim, self.height):
                for row, added in enumerate(self._mixture(start, lane, count)):
                    mixed = self.mixed + (start + row) * self.size + lane
                    old, decay = load_vectors(mixed, self.width), load_vectors(self.decay + lane, self.width)
                    store_vectors(mixed, map(multiply_add, old, decay, added))

    def _write_results(self) -> None:
        for lane in loop(0, self.count, LANES):
            factor = normalizer((self.total + lane).load(LANES))
            for start in loop(0, self.head_dim, LANES):
                for row, square in transposing(self.rows + start, self.padded_dim):
                    square.store((self.mixed + (start + row) * self.size + lane).load(LANES) * factor)
            for row in loop(0, minimum(LANES, self.count - lane)):
                target = self.problem.query(self.key_head, self.first_query + lane + row).target
                target.copy_from(self.rows + row * self.padded_dim, self.head_dim)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledAttention(Attention):
    """One task takes `width` vectors of one key head's queries through the cache, with a running softmax."""

    width: int
    tile: ClassVar[type[Tile]] = Tile

    def emit(self, frame: Frame) -> None:
        problem = Problem(frame, self)
        tiles = ceil_div(problem.queries_per_head, self.width * LANES)

        @frame.parallel(problem.batch * problem.kv_heads * tiles)
        def attend(task: Value) -> None:
            key_head, tile = divmod(task, tiles)
            self.tile(problem, self.width, key_head, tile * (self.width * LANES)).attend()
