"""From packed words to numbers, inside a kernel. The matmul variants and the lookup all share it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jquant_kernels.qarray import TABLE_SIZE, QArray
from jquant_kernels.tpu.chip import FIRST, LANES, SUBLANES, Chip
from jquant_kernels.tpu.layout import STRIP, Geometry

type Ref = Any
type Decoder = Callable[[jax.Array], jax.Array]
# What a table is gathered along: 128 lanes, two registers of 8 sublanes, or the 32 bytes of a lane.
type TableGather = Literal["lanes", "sublanes", "bytes"]

# The bfloat16 128, whose last bit is worth 1: a field ORed into it is converted for free.
_FIELD_OFFSET, _FIELD_OFFSET_BITS = 128, 0x4300_4300


class Leaves(NamedTuple):
    """A kernel's operands for one weight: the arrays, their block specs or their refs."""

    codes: Any
    scale: Any
    zero: Any
    table: Any

    @classmethod
    def of(cls, weight: QArray) -> "Leaves":
        return cls(weight.codes, weight.scale, weight.zero, weight.table)


def weight_specs(weight: QArray, block_k: int, block_n: int, index: Callable[..., tuple[Any, ...]]) -> Leaves:
    """`index` maps a grid step to the expert, if any, the block of inputs and the block of outputs."""
    geometry, expert = Geometry.of(weight), (None,) * (weight.ndim - 2)

    def scale_index(*step: Any) -> tuple[Any, ...]:
        *stack, k, n = index(*step)
        return (*stack, k if geometry.run else FIRST, n)

    scale = pl.BlockSpec((*expert, geometry.scale_rows(block_k), block_n), scale_index)
    table = pl.BlockSpec((TABLE_SIZE,), lambda *_: (FIRST,), memory_space=pltpu.SMEM)
    return Leaves(
        codes=pl.BlockSpec((*expert, geometry.word_rows(block_k), block_n), index),
        scale=scale,
        zero=None if weight.zero is None else scale,
        table=None if weight.table is None else table,
    )


def table_gathers(chip: Chip) -> list[TableGather]:
    """The gathers that the chip has, the best guess first."""
    gathers: list[TableGather] = ["sublanes", "lanes"] if chip.info.generation >= 5 else ["lanes"]
    if chip.info.generation >= 6:
        gathers.insert(0, "bytes")
    return gathers


def with_gather(table: Ref, gather: TableGather | None, body: Callable[[TableGather | None], None]) -> None:
    """Calls `body` with a gather that suits the table. Whether its entries fit in bytes shows only at run time."""
    if gather != "bytes":
        body(gather)
        return
    entries = [table[index] for index in range(TABLE_SIZE)]
    low, high = np.float32(-128), np.float32(127)
    exact = [entry == lax.clamp(low, entry, high).astype(jnp.int32).astype(jnp.float32) for entry in entries]
    lax.cond(functools.reduce(jnp.logical_and, exact), lambda: body("bytes"), lambda: body("sublanes"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """The part of a matrix that is in VMEM. A weight is `(code - base) * scale - shift`.

    Attributes:
        scale: float32 `[runs, N]`, like `shift`, and like `base` unless that is one number.
    """

    geometry: Geometry
    words: Ref
    decode: Decoder
    scale: jax.Array
    base: jax.Array | int
    shift: jax.Array | None

    @classmethod
    def load(cls, refs: Leaves, geometry: Geometry, inputs: int, gather: TableGather | None) -> "Block":
        """Reads the scales of the first `inputs` inputs; past them, the last block holds garbage."""
        format, rows = geometry.format, geometry.scale_rows(inputs)
        scale, zero = (None if ref is None else widen(ref[:rows, :]) for ref in (refs.scale, refs.zero))
        assert scale is not None
        base: jax.Array | int = 0
        if format.kind == "int":
            base = -geometry.midpoint if geometry.container == 8 else _FIELD_OFFSET
            if zero is None:
                base += geometry.midpoint
            elif format.zero == "point":
                base += zero
        decode = _decoder(geometry) if gather is None else _table_decoder(refs.table, gather, geometry, scale.shape[1])
        shift = zero if format.zero == "shift" else None
        return cls(geometry=geometry, words=refs.codes, decode=decode, scale=scale, base=base, shift=shift)

    def codes(self, span: slice) -> jax.Array:
        """`[inputs, N]` for a span of whole strips, in the cheapest dtype that holds them."""
        return self.decode(self.words[self.geometry.word_rows(span.start) : self.geometry.word_rows(span.stop), :])

    def weights(self, span: slice) -> jax.Array:
        """Float32 `[inputs, N]`."""
        run = self.geometry.run

        def per_input(per_run: jax.Array) -> jax.Array:
            if run is None:
                return per_run
            runs = range(span.start // run, span.stop // run)
            return jnp.concatenate([jnp.broadcast_to(per_run[r : r + 1], (run, per_run.shape[1])) for r in runs])

        return self._affine(self.codes(span).astype(jnp.float32), None, per_input)

    def scaled_sums(self, sums: jax.Array, x: jax.Array, runs: slice) -> jax.Array:
        """Turns `x @ codes` into `x @ weights`. Both arrays end in an axis of rows that `runs` broadcast to."""
        return self._affine(sums, x, lambda per_run: per_run[runs] if self.geometry.run else per_run)

    def _affine(self, values: jax.Array, x: jax.Array | None, align: Callable[[jax.Array], jax.Array]) -> jax.Array:
        base = (self.base or None) if isinstance(self.base, int) else align(self.base)
        shift = None if self.shift is None else align(self.shift)
        if x is not None and (base is not None or shift is not None):
            total = x.astype(jnp.float32).sum(-1, keepdims=True)
            base, shift = (None if term is None else term * total for term in (base, shift))
        values = (values if base is None else values - base) * align(self.scale)
        return values if shift is None else values - shift


def spans(inputs: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, inputs)) for start in range(0, inputs, size)]


def widen(stored: jax.Array) -> jax.Array:
    """Scales or zeros as float32. Int16 ones are the bits of float16 numbers."""
    if stored.dtype != jnp.int16:
        return stored.astype(jnp.float32)
    bits = stored.astype(jnp.int32)
    magnitude = bits & 0x7FFF
    # The top exponent lands on float32's, which keeps infinities and NaN.
    normal = lax.bitcast_convert_type((magnitude << 13) + (224 << 23), jnp.float32) * 2.0**-112
    # TPUs flush subnormal floats, so these go through an integer.
    value = lax.select(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    return lax.select(bits < 0, -value, value)


def take(source: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """`take_along_axis` for matrices, without its index arithmetic. `source` is one register long on `axis`."""
    other = (1 - axis,)
    numbers = lax.GatherDimensionNumbers((), (axis,), (axis,), other, other)
    return lax.gather(source, indices.reshape(*indices.shape, 1), numbers, (1, 1), mode="promise_in_bounds")


def _decoder(geometry: Geometry) -> Decoder:
    if (dtype := geometry.code_dtype) is not None:
        return lambda words: pltpu.bitcast(words, dtype)
    return lambda words: pltpu.bitcast(_cells(words, geometry) | _FIELD_OFFSET_BITS, jnp.bfloat16)


def _cells(words: jax.Array, geometry: Geometry) -> jax.Array:
    """Words whose cells hold one field each, in the order of the inputs."""
    bits, columns = geometry.container, words.shape[1]
    cell = bits * geometry.fields_per_cell
    # Reshaping and joining whole registers only renames them.
    strips = words.reshape(-1, geometry.word_rows(STRIP), columns)
    planes = jnp.concatenate([strips >> shift if shift else strips for shift in range(0, cell, bits)], axis=1)
    return planes.reshape(-1, columns) & sum(((1 << bits) - 1) << start for start in range(0, 32, cell))


def _table_decoder(table: Ref, gather: TableGather, geometry: Geometry, columns: int) -> Decoder:
    def laid_along(axis: int, rows: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
        position = lax.broadcasted_iota(jnp.int32, (rows, LANES), axis)
        laid = jnp.zeros(position.shape, jnp.float32)
        for index in range(TABLE_SIZE):
            laid = lax.select(position == index, lax.broadcast(table[index], laid.shape), laid)
        return laid if axis else jnp.concatenate([laid.astype(dtype)] * (columns // LANES), axis=1)

    def indices(words: jax.Array) -> jax.Array:
        return pltpu.bitcast(_cells(words, geometry), jnp.int8)

    if gather == "bytes":
        entries = laid_along(0, 4 * SUBLANES, jnp.int32).astype(jnp.int8)
        return lambda words: take(entries, indices(words), 0)

    if gather == "lanes":
        register = laid_along(1, SUBLANES)
        return lambda words: take(jnp.concatenate([register] * len(words)), indices(words).astype(jnp.int32), 1)

    both = laid_along(0, TABLE_SIZE)

    def from_two_registers(words: jax.Array) -> jax.Array:
        index = indices(words).astype(jnp.int32)
        sublane = index & (SUBLANES - 1)
        return lax.select(index < SUBLANES, take(both[:SUBLANES], sublane, 0), take(both[SUBLANES:], sublane, 0))

    return from_two_registers
