"""Float32 products with a plain float matrix, which is widened only in registers or in a small tile."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Pointer, Variable, stack
from jquant_kernels.cpu.codegen.tiles import Sums, load_vectors, transposing
from jquant_kernels.cpu.codegen.values import Value, ceil_div, maximum, minimum, multiply_add, where
from jquant_kernels.cpu.codegen.vectors import load_some, store_some, vectors_along, widen, zeros

_WEIGHTS_PER_TASK = 32 << 10
_ROWS_PER_TASK = 256
# Inputs that are summed on their own before they join the total. Short sums are also more accurate.
_DEPTH = 128
# Rows of the matrix that the streaming kernels read side by side.
_STREAMS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Operands:
    """`x` is `[M, K]` and `out` is `[M, N]`."""

    x: Pointer
    weight: Pointer
    out: Pointer
    m: Value
    k: Value
    n: Value


@dataclasses.dataclass(frozen=True, kw_only=True)
class FloatMatmul(Handler):
    """Takes `height` rows of `x` at a time. The matrix is `[K, N]`, or `[N, K]` if `transposed`."""

    dtype: np.dtype
    transposed: bool
    height: int

    def __call__(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((len(x), weight.shape[0 if self.transposed else 1]), jnp.float32)
        return self.call([x.astype(jnp.float32), weight], [result, *self.scratch(weight)]).astype(x.dtype)

    def scratch(self, weight: jax.Array) -> Sequence[jax.ShapeDtypeStruct]:
        return ()

    def operands(self, frame: Frame, rows: int | None) -> _Operands:
        x, (m, k) = frame.operand("x", np.float32, rows, None)
        out, (_, n) = frame.result("out", np.float32, m, None)
        weight, _ = frame.operand("weight", self.dtype, *((n, k) if self.transposed else (k, n)))
        return _Operands(x=x, weight=weight, out=out, m=m, k=k, n=n)


class StreamedMatmul(FloatMatmul):
    """For exactly `height` rows: each thread reads one stretch of the matrix from front to back."""

    def scratch(self, weight: jax.Array) -> Sequence[jax.ShapeDtypeStruct]:
        inputs, outputs = weight.shape
        shape = (-(-inputs // _DEPTH), self.height, outputs + -outputs % LANES)
        return () if self.transposed else [jax.ShapeDtypeStruct(shape, jnp.float32)]

    def emit(self, frame: Frame) -> None:
        call = self.operands(frame, self.height)
        if self.transposed:
            self._dot_rows(frame, call)
        else:
            self._add_rows(frame, call)

    def _dot_rows(self, frame: Frame, call: _Operands) -> None:
        height, width = self.isa.float_tile
        streams = min(_STREAMS, max(1, height * width // self.height))
        per_task = maximum(_WEIGHTS_PER_TASK // (call.k * streams), 1) * streams

        @frame.parallel(ceil_div(call.n, per_task))
        def multiply(task: Value) -> None:
            for first in loop(task * per_task, minimum((task + 1) * per_task, call.n), streams):
                outputs = [minimum(first + at, call.n - 1) for at in range(streams)]
                sums = Sums(self.height, streams)
                for column, count, weights in self._sweep([call.weight + row * call.k for row in outputs], call.k):
                    inputs = [load_some(call.x + row * call.k + column, count) for row in range(self.height)]
                    sums.add_products(inputs, weights)
                for row, totals in enumerate(sums.values):
                    for output, total in zip(outputs, totals, strict=True):
                        (call.out + row * call.n + output).store(total.sum())

    def _add_rows(self, frame: Frame, call: _Operands) -> None:
        parts, stride = ceil_div(call.k, _DEPTH), ceil_div(call.n, LANES) * LANES
        partials, _ = frame.result("scratch", np.float32, parts, self.height, stride)

        @frame.parallel(parts)
        def multiply(part: Value) -> None:
            sums = partials + part * self.height * stride
            sums.clear(self.height * stride)
            for first in loop(part * _DEPTH, minimum((part + 1) * _DEPTH, call.k), _STREAMS):
                inputs = [minimum(first + at, call.k - 1) for at in range(_STREAMS)]
                factors = [[(call.x + row * call.k + at).load() for at in inputs] for row in range(self.height)]
                for column, _, weights in self._sweep([call.weight + row * call.n for row in inputs], call.n):
                    for row in range(self.height):
                        total = (sums + row * stride + column).load(LANES)
                        for at, values in enumerate(weights):
                            total = where(first + at < call.k, multiply_add(factors[row][at], values, total), total)
                        (sums + row * stride + column).store(total)

        columns_per_task = maximum(_WEIGHTS_PER_TASK // (parts * self.height * LANES), 1) * LANES

        @frame.parallel(ceil_div(call.n, columns_per_task))
        def add_parts(task: Value) -> None:
            for row in loop(0, self.height):
                for column in loop(task * columns_per_task, minimum((task + 1) * columns_per_task, call.n), LANES):
                    total = Variable(zeros())
                    for part in loop(0, parts):
                        total.value += (partials + (part * self.height + row) * stride + column).load(LANES)
                    store_some(call.out + row * call.n + column, total.value, call.n - column)

    def _sweep(self, rows: Sequence[Pointer], length: Value) -> Iterator[tuple[Value, Value | int, list[Value]]]:
        """Loops along neighbouring rows, giving a column, how many follow it, and each row's vector there."""
        for column, count in vectors_along(length):
            # Memory is fastest in order, so the next rows are fetched one after another.
            for offset in range(0, len(rows) * LANES, CACHE_LINE // self.dtype.itemsize):
                (rows[0] + (length + column) * len(rows) + offset).prefetch()
            yield column, count, [widen(self.isa, load_some(row + column, count)) for row in rows]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TiledMatmul(FloatMatmul):
    """Widens a tile of the matrix at a time, and multiplies many rows by it.

    Attributes:
        strips: the neighbouring tiles of a task. Memory is slow to give a few bytes of each row of `[K, N]`.
    """

    strips: int = 1

    @property
    def _width(self) -> int:
        return self.isa.float_tile[1]

    @property
    def _stride(self) -> int:
        return self._width * LANES

    def emit(self, frame: Frame) -> None:
        call, stride = self.operands(frame, None), self._stride
        span = self.strips * stride
        spans = ceil_div(call.n, span)
        # Whole bands, or two tasks would write the same rows.
        rows_per_task = math.ceil(_ROWS_PER_TASK / self.height) * self.height

        @frame.parallel(ceil_div(call.m, rows_per_task) * spans)
        def multiply(task: Value) -> None:
            first_row, first = task // spans * rows_per_task, task % spans * span
            tile = stack(np.float32, _DEPTH * stride)
            for start in loop(0, call.k, _DEPTH):
                depth = minimum(_DEPTH, call.k - start)
                for output in loop(first, minimum(first + span, call.n), stride):
                    (self._fill_transposed if self.transposed else self._fill)(call, tile, start, depth, output)
                    for row in loop(first_row, minimum(first_row + rows_per_task, call.m), self.height):
                        sums = self._multiply(call, tile, row, start, depth)
                        self._add_to_result(call, sums.spill(), row, output, is_first=start.equals(0))

    def _multiply(self, call: _Operands, tile: Pointer, row: Value, start: Value, depth: Value) -> Sums:
        inputs = [call.x + minimum(row + at, call.m - 1) * call.k + start for at in range(self.height)]
        sums = Sums(self.height, self._width)
        for index in loop(0, depth):
            right = load_vectors(tile + index * self._stride, self._width)
            sums.add_products(((source + index).load() for source in inputs), right)
        return sums

    def _fetch(self, call: _Operands, start: Value, output: Value, index: Value) -> None:
        """Each row of a tile asks for as many of the weights that come next, in the order of memory."""
        stride, span = self._stride, self.strips * self._stride
        if self.transposed:
            ahead = call.weight + (output + stride) * call.k + (start + index) * stride
        else:
            place = output % span * _DEPTH + index * stride
            corner = output // span * span + where(start + _DEPTH < call.k, (start + _DEPTH) * call.n, span)
            ahead = call.weight + corner + place // span * call.n + place % span
        for at in range(0, stride, CACHE_LINE // self.dtype.itemsize):
            (ahead + at).prefetch()

    def _fill(self, call: _Operands, tile: Pointer, start: Value, depth: Value, output: Value) -> None:
        stride = self._stride
        for index in loop(0, depth):
            self._fetch(call, start, output, index)
            for at in range(0, stride, LANES):
                source = call.weight + (start + index) * call.n + output + at
                (tile + index * stride + at).store(widen(self.isa, load_some(source, call.n - output - at)))

    def _fill_transposed(self, call: _Operands, tile: Pointer, start: Value, depth: Value, output: Value) -> None:
        stride = self._stride
        for at in loop(0, stride, LANES):
            for index in loop(0, depth, LANES):
                for row, square in transposing(tile + index * stride + at, stride):
                    source = call.weight + minimum(output + at + row, call.n - 1) * call.k + start + index
                    self._fetch(call, start, output, index + row)
                    square.store(widen(self.isa, load_some(source, depth - index)))

    def _add_to_result(self, call: _Operands, sums: Pointer, first_row: Value, output: Value, is_first: Value) -> None:
        for row in loop(0, minimum(self.height, call.m - first_row)):
            for at, added in enumerate(load_vectors(sums + row * self._stride, self._width)):
                column = output + at * LANES
                target = call.out + (first_row + row) * call.n + column
                store_some(target, where(is_first, 0, load_some(target, call.n - column)) + added, call.n - column)
