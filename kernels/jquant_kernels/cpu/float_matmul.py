"""Float32 products with a plain float matrix, which is widened only in registers or in a small tile."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer, stack
from jquant_kernels.cpu.codegen.pool import parallel
from jquant_kernels.cpu.codegen.tiles import Sums, load_vectors, transpose_into
from jquant_kernels.cpu.codegen.values import Value, ceil_div, maximum, minimum, where
from jquant_kernels.cpu.codegen.vectors import load_some, store_some, widen

_WEIGHTS_PER_TASK = 32 << 10
_ROWS_PER_TASK = 256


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
    """Keeps sums for `height` rows of `x` and `width` outputs or vectors of outputs."""

    dtype: np.dtype
    height: int
    width: int

    def operands(self, frame: Frame, *, transposed: bool) -> _Operands:
        x, (m, k) = frame.operand("x", np.float32, None, None)
        out, (_, n) = frame.result("out", np.float32, m, None)
        weight, _ = frame.operand("weight", self.dtype, *((n, k) if transposed else (k, n)))
        return _Operands(x=x, weight=weight, out=out, m=m, k=k, n=n)

    def __call__(self, x: jax.Array, weight: jax.Array, outputs: int) -> jax.Array:
        return self.call([x.astype(jnp.float32), weight], [jax.ShapeDtypeStruct((len(x), outputs), jnp.float32)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowDots(FloatMatmul):
    """For a matrix `[N, K]` and exactly `height` rows: streams through the matrix once, with vectors along `K`."""

    def emit(self, frame: Frame) -> None:
        call = self.operands(frame, transposed=True)
        frame.require(call.m.equals(self.height), f"`x` must have {self.height} rows")
        per_task = maximum(_WEIGHTS_PER_TASK // (call.k * self.width), 1) * self.width
        whole = call.k // LANES * LANES

        @parallel(ceil_div(call.n, per_task))
        def _(task: Value) -> None:
            for first in loop(task * per_task, minimum((task + 1) * per_task, call.n), self.width):
                outputs = [minimum(first + at, call.n - 1) for at in range(self.width)]
                inputs = [call.x + row * call.k for row in range(self.height)]
                weights = [call.weight + output * call.k for output in outputs]
                sums = Sums(self.height, self.width)
                for column in loop(0, whole, LANES):
                    for row in weights:
                        (row + self.width * call.k + column).prefetch()
                    right = [widen(self.isa, (row + column).load(LANES)) for row in weights]
                    sums.add_products([(row + column).load(LANES) for row in inputs], right)
                with when(whole < call.k):
                    right = [widen(self.isa, load_some(row + whole, call.k - whole)) for row in weights]
                    sums.add_products([load_some(row + whole, call.k - whole) for row in inputs], right)
                for row, totals in enumerate(sums.values):
                    for output, total in zip(outputs, totals, strict=True):
                        (call.out + row * call.n + output).store(total.sum())


@dataclasses.dataclass(frozen=True, kw_only=True)
class WidenedTiles(FloatMatmul):
    """Widens `depth` inputs of `width` vectors of outputs at a time, and multiplies every row by that tile.

    Attributes:
        outputs_per_task: few rows need long stretches of a `[K, N]` matrix to read it at the speed of memory.
    """

    transposed: bool
    depth: int
    outputs_per_task: int

    def emit(self, frame: Frame) -> None:
        call = self.operands(frame, transposed=self.transposed)
        stretches, stride = ceil_div(call.n, self.outputs_per_task), self.width * LANES

        @parallel(ceil_div(call.m, _ROWS_PER_TASK) * stretches)
        def _(task: Value) -> None:
            chunk, stretch = divmod(task, stretches)
            tile, first_output = stack(np.float32, self.depth * stride), stretch * self.outputs_per_task
            for start in loop(0, call.k, self.depth):
                depth = minimum(self.depth, call.k - start)
                for output in loop(first_output, minimum(first_output + self.outputs_per_task, call.n), stride):
                    (self._fill_transposed if self.transposed else self._fill)(call, tile, start, depth, output)
                    for row in loop(chunk * _ROWS_PER_TASK, minimum((chunk + 1) * _ROWS_PER_TASK, call.m), self.height):
                        inputs = [call.x + minimum(row + at, call.m - 1) * call.k + start for at in range(self.height)]
                        sums = Sums(self.height, self.width)
                        for index in loop(0, depth):
                            right = load_vectors(tile + index * stride, self.width)
                            sums.add_products(((source + index).load() for source in inputs), right)
                        self._add_to_result(call, sums.spill(), row, output, is_first=start.equals(0))

    def _fill(self, call: _Operands, tile: Pointer, start: Value, depth: Value, output: Value) -> None:
        for index in loop(0, depth):
            for at in range(0, self.width * LANES, LANES):
                source = call.weight + (start + index) * call.n + output + at
                (source + self.depth * call.n).prefetch(2)
                values = widen(self.isa, load_some(source, call.n - output - at))
                (tile + index * (self.width * LANES) + at).store(values)

    def _fill_transposed(self, call: _Operands, tile: Pointer, start: Value, depth: Value, output: Value) -> None:
        stride = self.width * LANES
        for at in loop(0, stride, LANES):
            for index in loop(0, depth, LANES):

                def read(row: Value, at: Value = at, index: Value = index) -> Value:
                    source = call.weight + minimum(output + at + row, call.n - 1) * call.k + start + index
                    (source + self.depth).prefetch(2)
                    return widen(self.isa, load_some(source, depth - index))

                transpose_into(tile + index * stride + at, stride, read)

    def _add_to_result(self, call: _Operands, sums: Pointer, first_row: Value, output: Value, is_first: Value) -> None:
        for row in loop(0, minimum(self.height, call.m - first_row)):
            for at, added in enumerate(load_vectors(sums + row * (self.width * LANES), self.width)):
                column = output + at * LANES
                target = call.out + (first_row + row) * call.n + column
                store_some(target, where(is_first, 0, load_some(target, call.n - column)) + added, call.n - column)
