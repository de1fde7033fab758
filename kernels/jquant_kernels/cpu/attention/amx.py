"""Attention for many queries on the matrix unit, with a running softmax. Each row of a tile is a query.

One bfloat16 is too coarse for scores, which can be large and still matter to a hundredth. So every operand is the sum
of two, and a result is more exact than a float16.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from jquant_kernels.cpu.attention.problem import LOWEST_SCORE, Attention, CacheBuffer, Problem, normalizer
from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.amx import SIDE, TILE
from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack
from jquant_kernels.cpu.codegen.tiles import load_vectors, reduce_each, store_vectors, transposing
from jquant_kernels.cpu.codegen.values import Value, ceil_div, constant, maximum, minimum, multiply_add
from jquant_kernels.cpu.codegen.vectors import lane_numbers, load_some, store_some, zeros

# Slots that are rounded and scored at a time. They start at multiples of this, so no result depends on the tasks.
_SLOTS = 128
# A square of `SIDE` by `SIDE` is two tiles of leading bits, and two of what those leave.
_REST, _SQUARE = 2 * TILE, 4 * TILE


@dataclasses.dataclass(frozen=True, kw_only=True)
class AmxAttention(Attention):
    """One task takes `bands` times `SIDE` of one key head's queries through the cache."""

    bands: int

    def emit(self, frame: Frame) -> None:
        problem, size = Problem(frame, self), self.bands * SIDE
        parts = ceil_div(problem.queries_per_head, size)

        @frame.parallel(problem.batch * problem.kv_heads * parts)
        def attend(task: Value) -> None:
            key_head, part = divmod(task, parts)
            with amx.tiles():
                _Task(problem, size, key_head, part * size).attend()


class _Task:
    """`queries`, `keys`, `weights` and `values` are made of squares, with features innermost."""

    def __init__(self, problem: Problem, size: int, key_head: Value, first_query: Value) -> None:
        self.problem, self.key_head, self.first_query = problem, key_head, first_query
        self.count = minimum(size, problem.queries_per_head - first_query)
        self.head_dim, self.steps = problem.kernel.head_dim, -(-problem.kernel.head_dim // SIDE)
        self.width = self.steps * SIDE
        self.queries, self.keys = (stack(np.uint16, 2 * count * self.width) for count in (size, _SLOTS))
        self.values, self.weights = (stack(np.uint16, 2 * _SLOTS * count) for count in (self.width, SIDE))
        self.scores, self.mixed = stack(np.float32, SIDE * _SLOTS), stack(np.float32, size * self.width)
        self.firsts, self.ends = (stack(np.int32, size) for _ in range(2))
        self.largest, self.total, self.decay = (stack(np.float32, size) for _ in range(3))
        self.targets, self.bias_rows = (stack(np.int64, size) for _ in range(2))

    def attend(self) -> None:
        start, end = self._read_queries()
        for block in loop(start // _SLOTS * _SLOTS, end, _SLOTS):
            for slot in loop(maximum(block, start // SIDE * SIDE), minimum(block + _SLOTS, end), SIDE):
                self._round_slots(slot, start, end)
            for band in loop(0, self.count, SIDE):
                firsts, ends = ((array + band).load(SIDE) for array in (self.firsts, self.ends))
                first, stop = maximum(_least(firsts) // SIDE * SIDE, block), minimum(_most(ends), block + _SLOTS)
                with when((first < stop) & (start < end)):
                    stop = ceil_div(stop, SIDE) * SIDE
                    self._multiply_keys(band, first, stop)
                    for half in loop(0, SIDE, LANES):
                        self._exponentiate(band, half, first, stop)
                    self._mix_values(band, first, stop)
        for first in loop(0, self.count, LANES):
            (self.total + first).store(normalizer((self.total + first).load(LANES)))
        for number in loop(0, self.count):
            target, factor = (self.targets + number).follow(np.float32), (self.total + number).load()
            for at in range(0, self.head_dim, LANES):
                mixed = (self.mixed + number * self.width + at).load(LANES)
                store_some(target + at, mixed * factor, self.head_dim - at)

    def _read_queries(self) -> tuple[Value, Value]:
        """Gives the slots that any of them sees."""
        start, end = Variable(self.problem.capacity), Variable(0)
        for number in loop(0, ceil_div(self.count, SIDE) * SIDE):
            query = self.problem.query(self.key_head, self.first_query + number)
            start.value, end.value = minimum(start.value, query.first), maximum(end.value, query.end)
            (self.firsts + number).store(query.first.astype(np.int32))
            (self.ends + number).store(query.end.astype(np.int32))
            (self.targets + number).store(query.target.address)
            if query.bias is not None:
                (self.bias_rows + number).store(query.bias.address)
            (self.largest + number).store(LOWEST_SCORE)
            (self.total + number).store(0)
            store_vectors(self.mixed + number * self.width, [zeros()] * (2 * self.steps))
            parts = (load_some(query.source + at, self.head_dim - at) for at in range(0, self.head_dim, LANES))
            target = self.queries + number // SIDE * (self.steps * _SQUARE) + number % SIDE * SIDE
            store_vectors(target, self._split([part * self.problem.scale for part in parts]), _REST)
        return start.value, end.value

    def _round_slots(self, first: Value, start: Value, end: Value) -> None:
        """`SIDE` keys and values. Slots that no query sees may hold anything, so others stand in for them."""

        def read(buffer: CacheBuffer, index: Value) -> list[Value]:
            slot = self.key_head * self.problem.capacity + maximum(minimum(first + index, end - 1), start)
            buffer.prefetch(slot + SIDE)
            return buffer.read(slot)

        rows, place = stack(np.uint16, self.steps * _SQUARE), self._squares_of(first)
        for index in loop(0, SIDE):
            store_vectors(rows + index * SIDE, self._split(read(self.problem.keys, index)), _REST)
        for tile in loop(0, self.steps * _SQUARE, TILE):
            for row, square in transposing((self.keys + place + tile).view(np.float32), LANES):
                square.store((rows + tile + row * SIDE).view(np.float32).load(LANES))
        for index in loop(0, LANES):
            both = (self._filled(read(self.problem.values, index + apart)) for apart in (0, LANES))
            for at, pair in enumerate(zip(*both, strict=True)):
                target = self.values + place + index * SIDE + (at // 2 * _SQUARE + at % 2 * TILE)
                store_vectors(target, _in_two(*pair), _REST)

    def _multiply_keys(self, band: Value, first: Value, stop: Value) -> None:
        queries = self.queries + band // SIDE * (self.steps * _SQUARE)
        for slot in loop(first, stop, SIDE):
            keys, sums = self.keys + self._squares_of(slot), amx.Square()
            sums.clear()
            for at in range(0, self.steps * _SQUARE, _SQUARE):
                _add_products(sums, queries + at, keys + at)
            sums.store(self.scores + slot % _SLOTS, _SLOTS)

    def _exponentiate(self, band: Value, half: Value, first: Value, stop: Value) -> None:
        """Turns the products of `LANES` queries into weights."""
        problem, own, scores = self.problem, band + half, self.scores + half * _SLOTS
        firsts, ends, old_largest = ((array + own).load(LANES) for array in (self.firsts, self.ends, self.largest))
        largest = [Variable(constant(LOWEST_SCORE, np.float32, LANES)) for _ in range(LANES)]
        for slot in loop(first, stop, LANES):
            is_plain = (_most(firsts) <= slot) & (_least(ends) >= slot + LANES)
            with when(~is_plain | int(problem.bias is not None or problem.kernel.has_soft_cap)):
                slots = lane_numbers() + slot.astype(np.int32)
                for row in loop(0, LANES):
                    place, bias = scores + row * _SLOTS + slot % _SLOTS, None
                    if problem.bias is not None:
                        bias = load_some(
                            (self.bias_rows + own + row).follow(np.float32) + slot, problem.capacity - slot
                        )
                    is_visible = ((self.firsts + own + row).load() <= slots) & ((self.ends + own + row).load() > slots)
                    place.store(problem.score(place.load(LANES), bias, is_visible))
            for at, each in enumerate(largest):
                each.value = maximum((scores + slot % _SLOTS + at * _SLOTS).load(LANES), each.value)
        new_largest = maximum(reduce_each([each.value for each in largest], maximum), old_largest)
        (self.largest + own).store(new_largest)
        totals = stack(np.float32, LANES * LANES)
        for row in loop(0, LANES):
            total, shift = Variable(zeros()), (self.largest + own + row).load()
            for slot in loop(first % _SLOTS, first % _SLOTS + stop - first, SIDE):
                powers = [amx.rough_exp(each - shift) for each in load_vectors(scores + row * _SLOTS + slot, 2)]
                store_vectors(self.weights + (2 * slot + half + row) * SIDE, _in_two(*powers), _REST)
                total.value += powers[0] + powers[1]
            (totals + row * LANES).store(total.value)
        decay, added = amx.rough_exp(old_largest - new_largest), reduce_each(load_vectors(totals, LANES))
        old_total = (self.total + own).load(LANES)
        (self.total + own).store(multiply_add(old_total, decay, added))
        (self.decay + own).store(decay)
        with when(~(decay.equals(1) | old_total.equals(0)).all()):
            for row in loop(own, own + LANES):
                mixed, factor = self.mixed + row * self.width, (self.decay + row).load()
                store_vectors(mixed, [each * factor for each in load_vectors(mixed, 2 * self.steps)])

    def _mix_values(self, band: Value, first: Value, stop: Value) -> None:
        for step in loop(0, self.steps):
            mixed, sums = self.mixed + band * self.width + step * SIDE, amx.Square()
            sums.load(mixed, self.width)
            for slot in loop(first, stop, SIDE):
                weights = self.weights + slot % _SLOTS // SIDE * _SQUARE
                _add_products(sums, weights, self.values + self._squares_of(slot) + step * _SQUARE)
            sums.store(mixed, self.width)

    def _squares_of(self, slot: Value) -> Value:
        """Where they start among the keys, and among the values."""
        return slot % _SLOTS // SIDE * (self.steps * _SQUARE)

    def _filled(self, features: list[Value]) -> list[Value]:
        return features + [zeros()] * (2 * self.steps - len(features))

    def _split(self, features: list[Value]) -> Iterator[Value]:
        features = self._filled(features)
        for pair in zip(features[::2], features[1::2], strict=True):
            yield from _in_two(*pair, nearest=True)


def _in_two(first: Value, second: Value, *, nearest: bool = False) -> Iterable[Value]:
    """Pairs of their leading bits, and pairs of the rest. Taking the `nearest` leaves less, in one more step."""
    leading = [(each.view(np.uint32) + 0x8000 * nearest & 0xFFFF0000).view(np.float32) for each in (first, second)]
    return amx.upper_halves(*leading), amx.upper_halves(first - leading[0], second - leading[1])


def _add_products(sums: amx.Square, left: Pointer, right: Pointer) -> None:
    """That of the two rests is too small to matter."""
    sums.add_products(left + _REST, right)
    sums.add_products(left, None)
    sums.add_products(None, right + _REST)


def _most(slots: Value) -> Value:
    return slots.max().astype(np.int64)


def _least(slots: Value) -> Value:
    return 0 - _most(0 - slots)
