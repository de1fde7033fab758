"""Kernels for many rows on the matrix unit: one packed matrix, or two with an activation between them."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.cpu import amx_products
from jquant_kernels.cpu.bands import Bands, NeededRows
from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.amx import SIDE
from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import finish, loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer
from jquant_kernels.cpu.codegen.values import Value, concatenate
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group
from jquant_kernels.cpu.matmul import Matmul, Result
from jquant_kernels.cpu.rows import Rows
from jquant_kernels.cpu.rowwise import activated
from jquant_kernels.cpu.weights import Encoding, Weights, leaves
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity


@dataclasses.dataclass(frozen=True, kw_only=True)
class AmxMatmul(Matmul):
    inputs: Literal["rounded"] = "rounded"
    height: int = SIDE
    width: int = SIDE // LANES

    @property
    def bytes_per_block(self) -> int:
        return amx_products.BYTES_PER_BLOCK

    def longest_chunk(self, blocks: Value) -> Value:
        return amx_products.longest_chunk(blocks)

    def multiply(self, frame: Frame, weights: Weights, rows: Rows, x_scale: Pointer | None, result: Result) -> None:
        amx_products.multiply(frame, weights, rows.bands, amx_products.round_rows(frame, rows), result.write)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AmxFeedForward(Handler):
    """The rows between the two products, of whole blocks, exist only in bfloat16, and so stay in the cache."""

    up: Encoding
    down: Encoding
    nonlinearity: Nonlinearity
    has_up_bias: bool
    has_down_bias: bool
    has_residual: bool
    skips_rows: bool

    def __call__(
        self,
        x: jax.Array,
        residual: jax.Array | None,
        needed: jax.Array | None,
        up: QArray,
        up_bias: jax.Array | None,
        down: QArray,
        down_bias: jax.Array | None,
    ) -> jax.Array:
        x, bands = pad_to_multiple(x, BLOCK), -(-len(x) // SIDE)
        shapes = ((bands, width // BLOCK, SIDE, amx_products.BYTES_PER_BLOCK) for width in (x.shape[1], down.shape[1]))
        scratch = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in shapes]
        biases = (None if bias is None else bias.astype(jnp.float32) for bias in (up_bias, down_bias))
        return self.call(
            [*leaves(up), *leaves(down), x, *biases, residual, needed],
            [jax.ShapeDtypeStruct((len(x), down.shape[0]), jnp.float32), *NeededRows.scratch(needed), *scratch],
            blocks_per_group=np.int64(blocks_per_group(up)),
            second_blocks_per_group=np.int64(blocks_per_group(down)),
        )

    def emit(self, frame: Frame) -> None:
        up = Weights(frame, self.isa, self.up)
        down = Weights(frame, self.isa, self.down, attribute="second_blocks_per_group")
        x, (count, columns) = frame.operand("x", np.float32, None, up.blocks * BLOCK)
        out, (_, outputs) = frame.result("out", np.float32, count, None)
        width, parts = down.blocks * BLOCK, self.nonlinearity.parts
        up.require_shape(frame, width * parts, columns)
        down.require_shape(frame, outputs, width)
        up_bias = frame.operand("up_bias", np.float32, width * parts)[0] if self.has_up_bias else None
        down_bias = frame.operand("down_bias", np.float32, outputs)[0] if self.has_down_bias else None
        residual = frame.operand("residual", np.float32, count, outputs)[0] if self.has_residual else None
        needed = NeededRows(frame, count, out, outputs) if self.skips_rows else None
        up_bands, down_bands = (
            Bands(count, SIDE, amx_products.longest_chunk(each.blocks), needed) for each in (up, down)
        )
        with when(up_bands.count.equals(0)):
            finish()
        rounded = amx_products.round_rows(frame, Rows(x, up.blocks, up_bands, None))
        hidden = amx_products.row_tiles(frame, "hidden", down_bands, down.blocks)

        def activate(band: Value, strip: Value, sums: Pointer, rows: tuple[Value, Value]) -> None:
            lanes, column = SIDE // parts, strip * LANES
            target = hidden + (band * down.blocks + column // BLOCK) * (SIDE * BLOCK) + column % BLOCK

            def read(row: Value, part: int) -> Value:
                values = (sums + row * SIDE + part * LANES).load(lanes)
                return values if up_bias is None else values + (up_bias + column + width * part).load(lanes)

            for row in loop(*rows):
                values = activated(self.nonlinearity, [read(row, part) for part in range(parts)])
                (target + row * BLOCK).store(amx.to_bfloat16(concatenate([values] * parts)).split(parts)[0])

        amx_products.multiply(frame, up, up_bands, rounded, activate, gated=self.nonlinearity.gated)
        result = Result(out, outputs, down_bias, residual, down_bands, SIDE // LANES)
        amx_products.multiply(frame, down, down_bands, hidden, result.write)
