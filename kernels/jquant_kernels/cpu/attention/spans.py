"""Attention for a few queries per key head, as in decoding: vectors run along the head, and tasks along the cache."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.attention.problem import Attention, Problem, Query, lowest_scores, normalizer
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.tiles import Sums, load_vectors, reduce_each, store_vectors
from jquant_kernels.cpu.codegen.values import Value, ceil_div, maximum, minimum, multiply_add, where
from jquant_kernels.cpu.codegen.vectors import exp, first_lanes, load_some, store_some, zeros
from jquant_kernels.keyvalues import KeyValues

# Slots in one task. It is fixed, so that the order of the sums does not depend on the threads.
_SPAN = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpanAttention(Attention):
    """Each span of slots gives every query a partial result, and a second pass weighs these together.

    The queries of a key head come in `bands` of `queries` each, which have tasks of their own.
    """

    queries: int
    bands: int = 1

    @property
    def _partial(self) -> np.dtype:
        """`mixed` and `total` are sums under the weights `exp(score - largest)`."""
        return np.dtype([("mixed", "f4", self.vectors * LANES), ("largest", "f4", LANES), ("total", "f4", LANES)])

    def scratch(self, cache: KeyValues) -> Sequence[jax.ShapeDtypeStruct]:
        shape = (*cache.keys.shape[:2], self.bands * -(-cache.capacity // _SPAN), self.queries, self._partial.itemsize)
        return [jax.ShapeDtypeStruct(shape, jnp.uint8)]

    def emit(self, frame: Frame) -> None:
        problem = Problem(frame, self)
        total = self.bands * self.queries
        frame.require(problem.queries_per_head.equals(total), f"each key head must have {total} queries")
        shape = (problem.batch, problem.kv_heads, ceil_div(problem.capacity, _SPAN) * self.bands, self.queries)
        partials = frame.result("scratch", np.uint8, *shape, self._partial.itemsize)[0].view(self._partial)
        longest = Variable(0)
        for sequence in loop(0, problem.batch):
            longest.value = maximum(longest.value, problem.query(sequence * problem.kv_heads, total - 1).end)
        spans = ceil_div(longest.value, _SPAN)

        @frame.parallel(problem.batch * problem.kv_heads * self.bands * spans)
        def attend(task: Value) -> None:
            self._attend(problem, *divmod(task, spans), partials + task * self.queries)

        @frame.parallel(problem.batch * self.bands)
        def merge(task: Value) -> None:
            for band in loop(task * problem.kv_heads, (task + 1) * problem.kv_heads):
                for number in loop(0, self.queries):
                    first = partials + band * spans * self.queries + number
                    self._merge(first, spans, self._query(problem, band, number).target)

    def _query(self, problem: Problem, band: Value, number: Value | int) -> Query:
        """Bands are numbered through all key heads."""
        key_head, within = divmod(band, self.bands)
        return problem.query(key_head, within * self.queries + number)

    def _attend(self, problem: Problem, band: Value, span: Value, partials: Pointer) -> None:
        key_head = band // self.bands
        queries = [self._query(problem, band, number) for number in range(self.queries)]
        first = maximum(span * _SPAN, queries[0].first)
        count = minimum((span + 1) * _SPAN, queries[-1].end) - first
        first_slot = key_head * problem.capacity + first
        weights = stack(np.float32, self.queries * _SPAN)
        self._multiply_keys(problem, queries, first_slot, count, weights)
        for number in loop(0, self.queries):
            query = self._query(problem, band, number)
            self._exponentiate(problem, query, first, count, weights + number * _SPAN, partials + number)

        # Memory stays busy throughout: values are fetched while keys are multiplied, and now the next task's keys.
        is_last = first + count >= queries[-1].end
        next_slot = where(is_last, (key_head + 1) * problem.capacity + queries[0].first, first_slot + count)
        height, width = self.isa.float_tile
        step = max(1, height * width // self.queries)
        for start in range(0, self.vectors, step):
            vectors = range(start, min(start + step, self.vectors))
            sums = Sums(self.queries, len(vectors))
            for index in loop(0, count):
                if start == 0:
                    problem.keys.prefetch(next_slot + index)
                left = ((weights + number * _SPAN + index).load() for number in range(self.queries))
                sums.add_products(left, problem.values.read(first_slot + index, vectors))
            for row, mixed in enumerate(sums.values):
                store_vectors((partials + row)["mixed"] + start * LANES, mixed)

    def _multiply_keys(
        self, problem: Problem, queries: Sequence[Query], first_slot: Value, count: Value, products: Pointer
    ) -> None:
        starts = range(0, self.head_dim, LANES)
        scaled = [
            [load_some(query.source + at, self.head_dim - at) * problem.scale for at in starts] for query in queries
        ]
        unsummed = stack(np.float32, self.queries * LANES * LANES)
        unsummed.clear(self.queries * LANES * LANES)
        for start in loop(0, count, LANES):
            for index in loop(0, minimum(LANES, count - start)):
                slot = first_slot + start + index
                problem.keys.prefetch(slot + LANES)
                problem.values.prefetch(slot)
                sums = Sums(self.queries, 1)
                for at, key in enumerate(problem.keys.read(slot)):
                    sums.add_products([query[at] for query in scaled], [key])
                store_vectors(unsummed + index * LANES, [row[0] for row in sums.values], LANES * LANES)
            for number in loop(0, self.queries):
                square = load_vectors(unsummed + number * (LANES * LANES), LANES)
                (products + number * _SPAN + start).store(reduce_each(square))

    def _exponentiate(
        self, problem: Problem, query: Query, first: Value, count: Value, weights: Pointer, partial: Pointer
    ) -> None:
        """Turns one query's products into weights, in place."""
        largest, total = Variable(lowest_scores()), Variable(zeros())
        for start in loop(0, count, LANES):
            slot = first + start
            is_visible = first_lanes(query.end - slot) & ~first_lanes(query.first - slot) & first_lanes(count - start)
            bias = None if query.bias is None else load_some(query.bias + slot, count - start)
            scores = problem.score((weights + start).load(LANES), bias, is_visible)
            (weights + start).store(scores)
            largest.value = maximum(scores, largest.value)
        largest.value = largest.value.max()
        for start in loop(0, count, LANES):
            powers = exp((weights + start).load(LANES) - largest.value)
            (weights + start).store(powers)
            total.value += powers
        partial["largest"].store(largest.value)
        partial["total"].store(total.value)

    def _merge(self, partials: Pointer, spans: Value, target: Pointer) -> None:
        largest = Variable(lowest_scores())
        for span in loop(0, spans):
            largest.value = maximum((partials + span * self.queries)["largest"].load(LANES), largest.value)
        mixed, total = Sums(1, self.vectors), Variable(zeros())
        for span in loop(0, spans):
            partial = partials + span * self.queries
            share = exp(partial["largest"].load(LANES) - largest.value)
            mixed.add_products([share], load_vectors(partial["mixed"], self.vectors))
            total.value = multiply_add(share, partial["total"].load(LANES), total.value)
        factor = normalizer(total.value.sum())
        for at, values in enumerate(mixed.values[0]):
            store_some(target + at * LANES, values * factor, self.head_dim - at * LANES)
