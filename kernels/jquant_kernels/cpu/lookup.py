"""Rows of a packed matrix, as floats, or of a plain one."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer
from jquant_kernels.cpu.codegen.values import Value
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group
from jquant_kernels.cpu.rowwise import each_row
from jquant_kernels.cpu.weights import Encoding, Weights, leaves
from jquant_kernels.qarray import QArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookup(Handler):
    encoding: Encoding

    def __call__(self, table: QArray, ids: jax.Array) -> jax.Array:
        rows, columns = table.shape
        result = jax.ShapeDtypeStruct((len(ids), columns + -columns % BLOCK), jnp.float32)
        attributes = {"blocks_per_group": np.int64(blocks_per_group(table)), "rows": np.int64(rows)}
        return self.call([*leaves(table), ids], [result], None, **attributes)[:, :columns]

    def emit(self, frame: Frame) -> None:
        weights = Weights(frame, self.isa, self.encoding)
        rows = frame.attribute("rows", np.int64)
        ids, count = _checked_ids(frame, rows)
        out, (_, columns) = frame.result("out", np.float32, count, weights.blocks * BLOCK)
        weights.require_shape(frame, rows, columns)

        @frame.parallel(count)
        def read_row(at: Value) -> None:
            panel, lane = divmod((ids + at).load().astype(np.int64), LANES)
            for index, (block,) in weights.walk([panel], lane):
                target, factor = out + at * columns + index * BLOCK, block.factor()[0]
                for column, values in block.columns():
                    (target + column).store(values[0] * factor)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Take(Handler):
    """Copies the members of a plain array that has `rank` axes."""

    dtype: np.dtype
    rank: int

    def __call__(self, ids: jax.Array, table: jax.Array) -> jax.Array:
        return self.call([table, ids], [jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), self.dtype)])

    def emit(self, frame: Frame) -> None:
        table, (rows, *shape) = frame.operand("table", self.dtype, *[None] * self.rank)
        ids, count = _checked_ids(frame, rows)
        out, _ = frame.result("out", self.dtype, count, *shape)
        size = functools.reduce(Value.__mul__, shape)

        @each_row(frame, count, size)
        def copy(at: Value) -> None:
            (out + at * size).copy_from(table + (ids + at).load().astype(np.int64) * size, size)


def _checked_ids(frame: Frame, rows: Value) -> tuple[Pointer, Value]:
    ids, (count,) = frame.operand("ids", np.int32, None)
    for at in loop(0, count):
        row = (ids + at).load().astype(np.int64)
        frame.require((row >= 0) & (row < rows), "an id lies outside the table")
    return ids, count
