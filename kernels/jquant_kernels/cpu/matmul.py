"""The product of activations and a packed matrix, or of tiles of activations and their experts."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import finish, loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE
from jquant_kernels.cpu.codegen.tiles import Sums
from jquant_kernels.cpu.codegen.values import Value, ceil_div, constant, maximum, minimum, multiply_add
from jquant_kernels.cpu.codegen.vectors import load_some, store_some, vector_or_less, zeros
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group
from jquant_kernels.cpu.products import ROUNDED_BLOCK, Accumulate, FloatProducts, IntegerProducts, Rows
from jquant_kernels.cpu.weights import Encoding, Weights, leaves
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity

# The activations that one task goes through again for each strip of panels stay in the second-level cache.
_CHUNK_BYTES = 256 << 10
# A task is a few microseconds long, so that threads finish together.
_BLOCKS_PER_TASK = 128
_PREFETCH_BYTES = 8192
# With this many bands to a strip, each need fetch only one word of each block of the next.
BULK_BANDS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(Handler):
    """Multiplies a band of `height` rows by a strip of `width` panels at a time.

    Attributes:
        inputs: "float" multiplies in float32, "rounded" rounds float rows to int8, and "int8" takes them so.
        is_bulk: whether there are at least `BULK_BANDS` bands.
        is_stack: whether the weight is a stack, from which each tile of rows names its expert.
        nonlinearity: what "rounded" rows, of whole blocks, pass through first.
        has_residual: whether a matrix of the result's shape is added to it.
    """

    encoding: Encoding
    inputs: Literal["float", "rounded", "int8"]
    height: int
    width: int
    is_bulk: bool = False
    has_bias: bool = False
    is_stack: bool = False
    nonlinearity: Nonlinearity | None = None
    has_residual: bool = False

    @property
    def _parts(self) -> int:
        return 1 if self.nonlinearity is None else self.nonlinearity.parts

    def __call__(
        self,
        x: jax.Array,
        weight: QArray,
        x_scale: jax.Array | None = None,
        bias: jax.Array | None = None,
        experts: jax.Array | None = None,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 `[tiles, M, N]` for `x` `[tiles, M, K]`."""
        if self.inputs != "int8":
            x, x_scale = x.astype(jnp.float32) if x_scale is None else x.astype(jnp.float32) * x_scale, None
        x = pad_to_multiple(x, BLOCK)
        tiles, count, columns = x.shape
        results = [jax.ShapeDtypeStruct((tiles, count, weight.shape[-2]), jnp.float32)]
        if self.inputs != "float":
            blocks = columns // (BLOCK * self._parts)
            scratch = (tiles * -(-count // self.height), blocks, self.height, ROUNDED_BLOCK.itemsize)
            results.append(jax.ShapeDtypeStruct(scratch, jnp.uint8))
        operands = [*leaves(weight), x, x_scale, None if bias is None else bias.astype(jnp.float32), experts, residual]
        return self.call(operands, results, blocks_per_group=np.int64(blocks_per_group(weight)))

    def emit(self, frame: Frame) -> None:
        weights = Weights(frame, self.isa, self.encoding, is_stack=self.is_stack)
        x_dtype = np.int8 if self.inputs == "int8" else np.float32
        columns = weights.blocks * BLOCK
        x, (tiles, count, _) = frame.operand("x", x_dtype, None, None, columns * self._parts)
        out, (_, _, outputs) = frame.result("out", np.float32, tiles, count, None)
        weights.require_shape(frame, outputs, columns)
        x_scale = frame.operand("x_scale", np.float32, count * tiles, 1)[0] if self.inputs == "int8" else None
        bias = frame.operand("bias", np.float32, outputs)[0] if self.has_bias else None
        experts = frame.operand("experts", np.int32, tiles)[0] if self.is_stack else None
        residual = frame.operand("residual", np.float32, tiles, count, outputs)[0] if self.has_residual else None
        if experts is not None:
            for tile in loop(0, tiles):
                frame.require((experts + tile).load().astype(np.int64) < weights.experts, "no such expert")

        rows = Rows(x, tiles, count, weights.blocks, self.height, self.nonlinearity)
        products = FloatProducts(rows) if self.inputs == "float" else IntegerProducts(frame, rows, x_scale, weights)
        band_bytes = weights.blocks * (self.height * products.bytes_per_block)
        chunks = ceil_div(rows.bands, maximum(_CHUNK_BYTES // band_bytes, 2 * BULK_BANDS))
        bands_per_chunk = ceil_div(rows.bands, chunks)
        panels_per_task = maximum(_BLOCKS_PER_TASK // (weights.blocks * bands_per_chunk * self.width), 1) * self.width
        tasks_per_chunk = ceil_div(weights.panels, panels_per_task)

        code_bytes = weights.panels * weights.blocks * (self.encoding.format.bits * CACHE_LINE)

        @frame.parallel(tiles * chunks * tasks_per_chunk, None if self.is_stack else (weights.codes, code_bytes))
        def multiply(task: Value) -> None:
            tile, chunk = divmod(task // tasks_per_chunk, chunks)
            expert = constant(0) if experts is None else (experts + tile).load().astype(np.int64)
            with when(expert < 0):
                finish()
            first = task % tasks_per_chunk * panels_per_task
            for strip in loop(first, minimum(first + panels_per_task, weights.panels), self.width):
                panels = [expert * weights.panels + minimum(strip + at, weights.panels - 1) for at in range(self.width)]
                for band in loop(chunk * bands_per_chunk, minimum((chunk + 1) * bands_per_chunk, rows.bands)):
                    totals = self._multiply(weights, panels, products.band(tile, band), band).spill()
                    for at in range(self.width):
                        column = (strip + at) * LANES
                        for some in vector_or_less(outputs - column):
                            addend = zeros() if bias is None else load_some(bias + column, some)
                            for row in loop(0, minimum(self.height, count - band * self.height)):
                                place = (tile * count + band * self.height + row) * outputs + column
                                total = (totals + (row * self.width + at) * LANES).load(LANES)
                                total = multiply_add(total, products.factor, addend)
                                if residual is not None:
                                    total += load_some(residual + place, some)
                                store_some(out + place, total, some)

    def _multiply(self, weights: Weights, panels: list[Value], accumulate: Accumulate, band: Value) -> Sums:
        # Single panels are one stream. A wider strip is several, so each panel fetches its place in the next strip.
        blocks_ahead = constant(_PREFETCH_BYTES // (CACHE_LINE * self.encoding.format.bits))
        blocks_ahead = blocks_ahead if self.width == 1 else weights.blocks * self.width
        groups_ahead = ceil_div(blocks_ahead, weights.blocks_per_group) + 2
        only_word = band % self.encoding.format.bits if self.is_bulk else None
        totals = Sums(self.height, self.width)
        for index, blocks in weights.walk(panels):
            for block in blocks:
                block.prefetch(blocks_ahead, groups_ahead, only_word)
            totals.values = accumulate(index, blocks, totals.values)
        return totals
