"""Rows of a packed matrix, as floats."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.values import Value
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group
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
        ids, (count,) = frame.operand("ids", np.int32, None)
        out, (_, columns) = frame.result("out", np.float32, count, weights.blocks * BLOCK)
        weights.require_shape(frame, rows, columns)
        for at in loop(0, count):
            row = (ids + at).load().astype(np.int64)
            frame.require((row >= 0) & (row < rows), "an id lies outside the table")

        @frame.parallel(count)
        def read_row(at: Value) -> None:
            panel, lane = divmod((ids + at).load().astype(np.int64), LANES)
            for index, (block,) in weights.walk([panel], lane):
                target, factor = out + at * columns + index * BLOCK, block.factor()[0]
                for column, values in block.columns():
                    (target + column).store(values[0] * factor)
