"""The product of activations and a packed matrix, or of each row and its expert."""

import dataclasses
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.cpu.bands import Bands, ExpertBands, NeededRows
from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import finish, loop, when
from jquant_kernels.cpu.codegen.isa import LANES, InstructionSet
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Pointer
from jquant_kernels.cpu.codegen.tiles import StoredSums, Sums
from jquant_kernels.cpu.codegen.values import Operand, Value, ceil_div, constant, maximum, minimum, multiply_add
from jquant_kernels.cpu.codegen.vectors import load_some, store_some, vector_or_less, zeros
from jquant_kernels.cpu.layout import BLOCK, blocks_per_group
from jquant_kernels.cpu.products import Accumulate, FloatProducts, IntegerProducts
from jquant_kernels.cpu.rows import Coding, Rows
from jquant_kernels.cpu.weights import Encoding, Weights, leaves
from jquant_kernels.qarray import QArray, QFormat
from jquant_kernels.rowwise import Nonlinearity

# The activations that one task goes through again for each strip of panels stay in the second-level cache.
_CHUNK_BYTES = 256 << 10
# A task is a few microseconds long, so that threads finish together.
_BLOCKS_PER_TASK = 128
_PREFETCH_BYTES = 8192
_LOWEST_HALVED = 4
# With this many bands to a strip, each need fetch only one word of each block of the next.
BULK_BANDS = 8
# A longer run is faster but coarser, which is lost in the error of a table's 4 bits.
SHORT_RUN, _LONG_RUN = 2, 4

type Inputs = Literal["float", "rounded", "precise", "int8"]


def coding_of(isa: InstructionSet, format: QFormat, inputs: Inputs) -> Coding:
    if inputs == "precise":
        return Coding(np.dtype(np.int16))
    run = None
    if inputs == "rounded" and isa.wants_runs and (format.kind == "table" or format.bits == 8):
        run = _LONG_RUN if format.kind == "table" else SHORT_RUN
    return Coding(np.dtype(np.int8), run)


@dataclasses.dataclass(frozen=True)
class Result:
    """`out` is `[M, outputs]`, and is written a band by a strip of `width` panels, `apart`, at a time."""

    out: Pointer
    outputs: Value
    bias: Pointer | None
    residual: Pointer | None
    bands: Bands
    width: int
    apart: Operand = 1

    def write(
        self, band: Value, strip: Value, totals: Pointer, rows: tuple[Operand, Value], factor: Operand = 1
    ) -> None:
        for at in range(self.width):
            column = (strip + at * self.apart) * LANES
            for some in vector_or_less(self.outputs - column):
                addend = zeros() if self.bias is None else load_some(self.bias + column, some)
                for row in loop(*rows):
                    place = self.bands.row(band, row) * self.outputs + column
                    total = multiply_add((totals + (row * self.width + at) * LANES).load(LANES), factor, addend)
                    if self.residual is not None:
                        total += load_some(self.residual + place, some)
                    store_some(self.out + place, total, some)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(Handler):
    """Multiplies a band of `height` rows by a strip of `width` panels at a time.

    Attributes:
        inputs: "float" multiplies in float32, "rounded" rounds float rows to int8 and "precise" to int16, and "int8"
            takes them as they are.
        fetchers: how many bands share the fetching of the next strip, so that memory is busy throughout this one.
        has_streams: whether each panel of a strip goes through its own part of the matrix, with no prefetching.
        is_stack: whether the weight is a stack, from which each row names its expert.
        nonlinearity: what "rounded" rows, of whole blocks, pass through first.
        has_residual: whether a matrix of the result's shape is added to it.
        skips_rows: whether an operand marks the rows that are needed.
    """

    encoding: Encoding
    inputs: Inputs
    height: int
    width: int
    fetchers: int = 1
    has_streams: bool = False
    has_bias: bool = False
    is_stack: bool = False
    nonlinearity: Nonlinearity | None = None
    has_residual: bool = False
    skips_rows: bool = False

    @property
    def _parts(self) -> int:
        return 1 if self.nonlinearity is None else self.nonlinearity.parts

    @property
    def coding(self) -> Coding:
        return coding_of(self.isa, self.encoding.format, self.inputs)

    @property
    def bytes_per_block(self) -> int:
        """Of one row, as the products read it."""
        return 4 * BLOCK if self.inputs == "float" else self.coding.record.itemsize

    def __call__(
        self,
        x: jax.Array,
        weight: QArray,
        x_scale: jax.Array | None = None,
        bias: jax.Array | None = None,
        experts: jax.Array | None = None,
        residual: jax.Array | None = None,
        needed: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 `[M, N]` for `x` `[M, K]`."""
        if self.inputs != "int8":
            x, x_scale = x.astype(jnp.float32) if x_scale is None else x.astype(jnp.float32) * x_scale, None
        x = pad_to_multiple(x, BLOCK)
        count, columns = x.shape
        results, bands = [jax.ShapeDtypeStruct((count, weight.shape[-2]), jnp.float32)], -(-count // self.height)
        results += NeededRows.scratch(needed)
        if self.is_stack:
            results += ExpertBands.scratch(count, self.height, weight.shape[0])
            bands = ExpertBands.most(count, self.height, weight.shape[0])
        if self.inputs != "float":
            scratch = (bands, columns // (BLOCK * self._parts), self.height, self.bytes_per_block)
            results.append(jax.ShapeDtypeStruct(scratch, jnp.uint8))
        bias = None if bias is None else bias.astype(jnp.float32)
        operands = [*leaves(weight), x, x_scale, bias, residual, needed, experts]
        return self.call(operands, results, blocks_per_group=np.int64(blocks_per_group(weight)))

    def emit(self, frame: Frame) -> None:
        weights = Weights(frame, self.isa, self.encoding, is_stack=self.is_stack)
        x_dtype = np.int8 if self.inputs == "int8" else np.float32
        columns = weights.blocks * BLOCK
        x, (count, _) = frame.operand("x", x_dtype, None, columns * self._parts)
        out, (_, outputs) = frame.result("out", np.float32, count, None)
        weights.require_shape(frame, outputs, columns)
        x_scale = frame.operand("x_scale", np.float32, count, 1)[0] if self.inputs == "int8" else None
        bias = frame.operand("bias", np.float32, outputs)[0] if self.has_bias else None
        residual = frame.operand("residual", np.float32, count, outputs)[0] if self.has_residual else None
        needed = NeededRows(frame, count, out, outputs) if self.skips_rows else None

        longest_chunk = self.longest_chunk(weights.blocks)
        bands: Bands
        if self.is_stack:
            bands = ExpertBands(frame, count, self.height, longest_chunk, weights.experts)
        else:
            bands = Bands(count, self.height, longest_chunk, needed)
        with when(bands.count.equals(0)):
            finish()
        rows = Rows(x, weights.blocks, bands, self.nonlinearity)
        self.multiply(frame, weights, rows, x_scale, Result(out, outputs, bias, residual, bands, self.width))

    def longest_chunk(self, blocks: Value) -> Value:
        return maximum(_CHUNK_BYTES // (blocks * (self.height * self.bytes_per_block)), 2 * BULK_BANDS)

    def multiply(self, frame: Frame, weights: Weights, rows: Rows, x_scale: Pointer | None, result: Result) -> None:
        bands = rows.bands
        products = (
            FloatProducts(rows)
            if self.inputs == "float"
            else IntegerProducts(frame, rows, x_scale, weights, self.coding)
        )
        blocks_per_strip = weights.blocks * ceil_div(bands.count, bands.chunks) * self.width
        strips, strips_per_task = ceil_div(weights.panels, self.width), maximum(_BLOCKS_PER_TASK // blocks_per_strip, 1)
        tasks_per_chunk = ceil_div(strips, strips_per_task)
        if self.has_streams:
            result = dataclasses.replace(result, apart=strips)

        @frame.parallel(bands.chunks * tasks_per_chunk, weights.stream(self.width if self.has_streams else 1))
        def multiply(task: Value) -> None:
            expert, first_band, end_band = bands.chunk(task // tasks_per_chunk)
            first = task % tasks_per_chunk * strips_per_task
            for number in loop(first, minimum(first + strips_per_task, strips)):
                strip = number if self.has_streams else number * self.width
                panels = weights.strip(expert, strip, self.width, result.apart)
                for band in loop(first_band, end_band):
                    size = bands.size(band)
                    for lower, height in itertools.pairwise((0, *self._heights)):
                        with when((size > lower) & (size <= height)):
                            totals = self._multiply(weights, panels, products.band(band, height), band, height)
                            result.write(band, strip, totals.spill(), (0, size), products.factor)

    @property
    def _heights(self) -> tuple[int, ...]:
        """Where only the running kernel knows how full a band is, it has code for half of one too."""
        may_be_short = (self.is_stack or self.skips_rows) and self.height >= _LOWEST_HALVED
        return (self.height // 2, self.height) if may_be_short else (self.height,)

    def _multiply(
        self, weights: Weights, panels: list[Value], accumulate: Accumulate, band: Value, height: int
    ) -> Sums:
        bits = self.encoding.format.bits
        # One band on single panels reads one stream. Otherwise each panel fetches its place in the next strip.
        is_one_stream = self.width == self.fetchers == 1
        blocks_ahead = (
            constant(_PREFETCH_BYTES // (CACHE_LINE * bits)) if is_one_stream else weights.blocks * self.width
        )
        groups_ahead = ceil_div(blocks_ahead, weights.blocks_per_group) + 2
        words = -(-bits // self.fetchers)
        first_word = band % -(-bits // words) * words
        is_crowded = self.isa.stores_totals and self.inputs != "float" and height > 2
        totals = (StoredSums if is_crowded else Sums)(height, self.width)
        for index, blocks in weights.walk(panels):
            # Memory is fastest in order, so each band takes one stretch. Many bands save more by a simpler address.
            word = first_word * weights.blocks - index * (bits - words) if self.fetchers < BULK_BANDS else first_word
            for block in () if self.has_streams else blocks:
                block.prefetch(blocks_ahead, groups_ahead, word, words)
            accumulate(index, blocks, totals)
        return totals
