"""Picks the kernel and its variant for each call."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels.backend import Backend, Declined, Kernel, MayRound
from jquant_kernels.cpu import layout
from jquant_kernels.cpu.amx_matmul import AmxFeedForward, AmxMatmul
from jquant_kernels.cpu.attention.amx import AmxAttention
from jquant_kernels.cpu.attention.append import Append
from jquant_kernels.cpu.attention.problem import Attention
from jquant_kernels.cpu.attention.rounded import RoundedAttention
from jquant_kernels.cpu.attention.spans import SpanAttention
from jquant_kernels.cpu.attention.split import SplitHeads
from jquant_kernels.cpu.attention.tiled import TiledAttention
from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.isa import LANES, Amx, InstructionSet, host_instruction_sets
from jquant_kernels.cpu.codegen.pool import thread_count
from jquant_kernels.cpu.codegen.vectors import FLOAT_DTYPES
from jquant_kernels.cpu.float_matmul import StreamedMatmul, TiledMatmul
from jquant_kernels.cpu.lookup import Lookup, Take
from jquant_kernels.cpu.matmul import BULK_BANDS, SHORT_RUN, Inputs, Matmul, coding_of
from jquant_kernels.cpu.memory import Allocator
from jquant_kernels.cpu.rowwise import Activate, Normalize
from jquant_kernels.cpu.weights import Encoding
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation

_ALLOCATOR = Allocator()
_CACHE_DTYPES = (*FLOAT_DTYPES, np.dtype(np.int8))
# With few rows, XLA may fuse a product into a plain loop, which is several times slower.
_MOST_FLOAT32_ROWS = 32
# The sums of more rows would not fit the registers.
_TILED_HEIGHTS = (4, 5, 6)
_MOST_STREAMED_ROWS, _WIDEST_SPAN = 8, 256
_MOST_SPAN_QUERIES, _MOST_QUERY_VECTORS = 8, 4
# So few tokens get the very bits of decoding them one by one, which speculation needs: rounding magnifies a last bit.
_MOST_STEPS = 15
# With less, rounding the keys and values costs what it saves.
_FEWEST_ROUNDED_QUERIES, _FEWEST_ROUNDED_SLOTS = 64, 256
# Attention keeps its tiles on the stack, of which a thread may have only 512 KiB.
_LARGEST_HEAD = 512
_TASKS_PER_THREAD = 6
# The rows and bits with so little arithmetic that several streams pay.
_LIGHT_PRODUCTS = ((1, 4), (1, 8), (2, 8))


class CpuBackend(Backend):
    """Vector kernels that are generated for `isa`, by default the best that this processor runs."""

    platform = "cpu"
    sorts_experts = True

    def __init__(self, *, interpret: bool = False, isa: InstructionSet | None = None) -> None:
        super().__init__(interpret=interpret)
        self.isa = isa or host_instruction_sets()[0]

    def pack(self, weight: QArray) -> QArray:
        return layout.pack(weight)

    def unpack(self, weight: QArray, rows: jax.Array | None = None) -> QArray:
        return layout.unpack(weight, rows)

    def place(self, array: np.ndarray) -> jax.Array:
        return _ALLOCATOR.place(array)

    def matmul(self, x: jax.Array, weight: QArray, dtype: np.dtype, may_round: MayRound) -> Sequence[Kernel]:
        _require_float(dtype)
        plain, biased = (self._matmul(x, weight, may_round, has_bias=has_bias) for has_bias in (False, True))

        def run(x: jax.Array, weight: QArray, x_scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
            return (plain if bias is None else biased)(x, weight, x_scale, bias).astype(dtype)

        return [Kernel(plain.name, run)]

    def rounds_to_bfloat16(self, weight: QArray, rows: int, tokens: int) -> bool:
        return self._has_tiles_for(_rows_per_matrix(weight, rows // tokens if tokens <= _MOST_STEPS else rows))

    def tiled_matmul(self, x: jax.Array, weight: QArray, may_round: MayRound) -> Sequence[Kernel]:
        _require_float(x.dtype)
        handler = self._matmul(x, weight, may_round, has_bias=False)

        def run(x: jax.Array, weight: QArray, experts: jax.Array) -> jax.Array:
            rows = handler(x.reshape(-1, x.shape[2]), weight, experts=experts.repeat(x.shape[1]))
            return rows.reshape(*x.shape[:2], -1).astype(x.dtype)

        return [Kernel(handler.name, run)]

    def lookup(self, table: QArray, ids: jax.Array, dtype: np.dtype) -> Sequence[Kernel]:
        handler = Lookup(isa=self.isa, encoding=Encoding.of(table))
        return [Kernel(handler.name, lambda table, ids: handler(table, ids).astype(dtype))]

    def float_matmul(self, x: jax.Array, weight: jax.Array, transposed: bool) -> Sequence[Kernel]:
        _require_float(x.dtype, weight.dtype)
        if x.dtype not in (jnp.float32, weight.dtype):
            raise Declined("the weight must first be rounded to the dtype of the input")
        if weight.size == 0 or (weight.dtype == jnp.float32 and len(x) > _MOST_FLOAT32_ROWS):
            raise Declined("XLA is as fast with this float32 matrix")
        shared: dict[str, Any] = {"isa": self.isa, "dtype": np.dtype(weight.dtype), "transposed": transposed}
        handler = (
            StreamedMatmul(height=len(x), **shared)
            if len(x) <= _MOST_STREAMED_ROWS
            else TiledMatmul(height=_tiled_height(len(x)), strips=1 if transposed else self._strips(weight), **shared)
        )
        return [Kernel(handler.name, handler)]

    def append(self, buffer: jax.Array, new: jax.Array) -> Sequence[Kernel]:
        if buffer.dtype not in _CACHE_DTYPES or 0 in (buffer.size, new.size):
            raise Declined("the CPU kernel writes to float32, float16, bfloat16 and int8 caches that are not empty")
        handler = Append(isa=self.isa, dtype=np.dtype(buffer.dtype))
        return [Kernel(handler.name, handler)]

    def attention(
        self, queries: jax.Array, cache: KeyValues, options: AttentionOptions, bias: jax.Array | None
    ) -> Sequence[Kernel]:
        _require_float(queries.dtype)
        head_dim = queries.shape[3]
        dtype, is_scaled = np.dtype(cache.keys.dtype), [cache.key_scale is not None, cache.value_scale is not None]
        if dtype not in _CACHE_DTYPES or cache.values.dtype != dtype or is_scaled != [dtype == np.int8] * 2:
            raise Declined("CPU attention reads float32, float16, bfloat16 and scaled int8 caches")
        if head_dim > _LARGEST_HEAD or 0 in (queries.size, cache.keys.size):
            raise Declined(f"CPU attention takes heads of 1 to {_LARGEST_HEAD} features, and no empty operand")
        handler = self._attention(queries, cache, options, has_bias=bias is not None)
        return [Kernel(handler.name, functools.partial(handler, options=options))]

    def normalize(self, x: jax.Array, norm: Normalization, dtype: DTypeLike = np.float32) -> Kernel:
        _require_float32(norm)
        handler = Normalize(isa=self.isa, centered=norm.centered, has_bias=norm.bias is not None)
        return Kernel(handler.name, lambda x, norm: handler(x.astype(jnp.float32), norm).astype(dtype))

    def activate(self, x: jax.Array, nonlinearity: Nonlinearity, dtype: DTypeLike = np.float32) -> Kernel:
        handler = Activate(isa=self.isa, nonlinearity=nonlinearity)
        return Kernel(handler.name, lambda x: handler(x.astype(jnp.float32)).astype(dtype))

    def fused_matmul(
        self, x: jax.Array, weight: QArray, nonlinearity: Nonlinearity | None, may_round: MayRound
    ) -> Kernel:
        _require_float32(x)
        plain = self._matmul(x, weight, may_round, has_bias=False)
        # An activation is fused with the rounding of whole blocks.
        inner = nonlinearity if plain.inputs == "rounded" and weight.shape[-1] % layout.BLOCK == 0 else None

        def run(
            x: jax.Array, residual: jax.Array | None, needed: jax.Array | None, weight: QArray, bias: jax.Array | None
        ) -> jax.Array:
            if nonlinearity is not None and inner is None:
                x = self.activate(x, nonlinearity).run(x)
            # Under `vmap` there are more rows than `plain` was picked for.
            product = self._matmul(x, weight, may_round, has_bias=bias is not None)
            # One band costs the same with fewer rows in it.
            needed = needed if len(x) > product.height else None
            handler = dataclasses.replace(
                product, nonlinearity=inner, has_residual=residual is not None, skips_rows=needed is not None
            )
            return handler(x, weight, bias=bias, residual=residual, needed=needed)

        return Kernel(plain.name, run)

    def feed_forward(self, x: jax.Array, up: QArray, down: QArray, nonlinearity: Nonlinearity) -> Kernel:
        _require_float32(x)
        if not self._has_tiles_for(len(x)) or down.shape[1] % layout.BLOCK:
            raise Declined("two products are fused on the matrix unit, with whole blocks between them")
        shared: dict[str, Any] = {"isa": self.isa, "up": Encoding.of(up), "down": Encoding.of(down)}

        def run(x: jax.Array, residual: jax.Array | None, needed: jax.Array | None, *layers: Any) -> jax.Array:
            has = {"has_up_bias": layers[1], "has_down_bias": layers[3], "has_residual": residual, "skips_rows": needed}
            flags: dict[str, Any] = {name: operand is not None for name, operand in has.items()}
            return AmxFeedForward(nonlinearity=nonlinearity, **shared, **flags)(x, residual, needed, *layers)

        return Kernel(AmxFeedForward.__name__, run)

    def take(self, table: jax.Array) -> Kernel:
        if table.dtype != jnp.bfloat16 or table.size == 0:
            raise Declined("only of bfloat16 does XLA widen a whole array to read a slice")
        handler = Take(isa=self.isa, dtype=np.dtype(table.dtype), rank=table.ndim)
        return Kernel(handler.name, handler)

    def split_heads(
        self, heads: jax.Array, kv_heads: int, rotation: Rotation | None, cache: KeyValues | None
    ) -> Kernel:
        _require_float32(heads, rotation)
        dtypes = {np.dtype(leaf.dtype) for leaf in jax.tree.leaves(cache or heads)}
        if dtypes != {np.dtype(np.float32)} and (dtypes != {np.dtype(np.float16)} or not self.isa.converts_halves):
            raise Declined("heads are split into float32 buffers, or float16 ones if the processor converts those")
        handler = SplitHeads(
            isa=self.isa,
            head_dim=heads.shape[3],
            pairs=0 if rotation is None else rotation.cos.shape[2],
            cache_dtype=dtypes.pop(),
            appends=cache is not None,
        )
        return Kernel(handler.name, functools.partial(handler, kv_heads=kv_heads))

    def _strips(self, weight: jax.Array) -> int:
        """As many of a float matrix `[K, N]` as leave each thread a few tasks."""
        span = min(_WIDEST_SPAN, weight.shape[1] // (_TASKS_PER_THREAD * thread_count()))
        return _power_of_two(max(1, span // (LANES * self.isa.float_tile[1])))

    def _has_tiles_for(self, rows: int) -> bool:
        return isinstance(self.isa, Amx) and rows > _MOST_STEPS

    def _attention(self, queries: jax.Array, cache: KeyValues, options: AttentionOptions, has_bias: bool) -> Attention:
        batch, count, heads, head_dim = queries.shape
        group = heads // cache.keys.shape[1]
        shared: dict[str, Any] = {
            "isa": self.isa,
            "head_dim": head_dim,
            "cache_dtype": np.dtype(cache.keys.dtype),
            "has_bias": has_bias,
            "has_soft_cap": options.soft_cap is not None,
            "packed": options.packed,
        }
        if options.may_round and self._has_tiles_for(count) and head_dim <= _LARGEST_HEAD // 2:
            # A task rounds the keys once for all its bands, but each thread needs a few tasks.
            bands = batch * count * heads // (amx.SIDE * _TASKS_PER_THREAD * thread_count())
            return AmxAttention(bands=min(_power_of_two(max(bands, 2)), 8, _LARGEST_HEAD // head_dim), **shared)
        widest = _MOST_QUERY_VECTORS if head_dim <= _LARGEST_HEAD // 2 else 1
        width = min(widest, _power_of_two(-(-count * group // LANES)))
        if options.packed:
            # A tile reads the keys of every sequence that it touches.
            return TiledAttention(width=min(width, 2, self.isa.float_tile[1]), **shared)
        if options.causal and count <= _MOST_STEPS and group <= _MOST_SPAN_QUERIES:
            return SpanAttention(queries=group, bands=count, **shared)
        if count * group <= _MOST_SPAN_QUERIES:
            return SpanAttention(queries=count * group, **shared)
        can_round = self.isa.multiplies_pairs and head_dim % (2 * LANES) == 0
        is_long = count >= _FEWEST_ROUNDED_QUERIES and cache.capacity >= _FEWEST_ROUNDED_SLOTS
        kind = RoundedAttention if options.may_round and can_round and is_long else TiledAttention
        return kind(width=width, **shared)

    def _matmul(self, x: jax.Array, weight: QArray, may_round: MayRound, *, has_bias: bool) -> Matmul:
        inputs: Inputs = "float"
        if x.dtype == jnp.int8 and weight.format.kind == "int":
            inputs = "int8"
        elif may_round == "int16":
            inputs = "precise" if weight.format.kind == "int" and self.isa.multiplies_pairs else "float"
        elif may_round and weight.format.kind in ("int", "table"):
            inputs = "rounded"
        most_rows, width = self.isa.tile
        if inputs in ("float", "precise") or coding_of(self.isa, weight.format, inputs).run == SHORT_RUN:
            # These gain little from sharing a weight among more rows than the registers hold.
            most_rows = min(most_rows, math.prod(self.isa.float_tile))
        rows = _rows_per_matrix(weight, math.prod(x.shape[:-1]))
        shared: dict[str, Any] = {
            "isa": self.isa,
            "encoding": Encoding.of(weight),
            "has_bias": has_bias,
            "is_stack": weight.ndim == 3,
        }
        if may_round is True and x.dtype != jnp.int8 and self._has_tiles_for(rows):
            return AmxMatmul(**shared)
        # Even bands leave the fewest rows of the last one empty.
        height = math.ceil(rows / math.ceil(rows / most_rows))
        if rows >= BULK_BANDS * most_rows:
            height = min(most_rows, self.isa.bulk_rows)
        if rows <= most_rows:
            # A single band waits for memory, which most processors read fastest in one stream.
            is_light = inputs in ("rounded", "precise") and (rows, weight.format.bits) in _LIGHT_PRODUCTS
            width = self.isa.streams if is_light else 1
            shared["has_streams"] = width > 1
        fetchers = min(BULK_BANDS, _power_of_two(-(-rows // height) + 1) // 2)
        return Matmul(inputs=inputs, height=height, width=width, fetchers=fetchers, **shared)


def _rows_per_matrix(weight: QArray, rows: int) -> int:
    return rows if weight.ndim == 2 else max(1, rows // weight.shape[0])


def _tiled_height(rows: int) -> int:
    """Reading a tile costs each band about half a row more."""
    return min(_TILED_HEIGHTS, key=lambda height: math.ceil(rows / height) * (height + 0.5))


def _power_of_two(count: int) -> int:
    """Rounds up, so that few variants are compiled."""
    return 1 << (count - 1).bit_length()


def _require_float32(*operands: Any) -> None:
    if any(leaf.dtype != np.float32 for leaf in jax.tree.leaves(operands)):
        raise Declined("CPU fusions take float32")


def _require_float(*dtypes: np.dtype) -> None:
    if any(dtype not in FLOAT_DTYPES for dtype in dtypes):
        raise Declined("CPU kernels take float32, float16 and bfloat16")
