"""Splits a fused projection into heads: rotates queries and keys, and writes keys and values to their buffers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import Pointer
from jquant_kernels.cpu.codegen.values import Value
from jquant_kernels.cpu.codegen.vectors import load_some, narrow, store_some
from jquant_kernels.cpu.rowwise import each_row
from jquant_kernels.keyvalues import KeyValues
from jquant_kernels.rowwise import Rotation


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitHeads(Handler):
    """Attributes:
    pairs: how many pairs of features are rotated.
    appends: whether the buffers are a cache, written in place, or new ones of just these tokens.
    """

    head_dim: int
    pairs: int
    cache_dtype: np.dtype
    appends: bool

    def __call__(
        self,
        heads: jax.Array,
        rotation: Rotation | None,
        cache: KeyValues | None,
        starts: jax.Array | None,
        kv_heads: int,
    ) -> tuple[jax.Array, KeyValues]:
        batch, count, total, _ = heads.shape
        shape = (batch, kv_heads, count, self.head_dim) if cache is None else cache.keys.shape
        buffer = jax.ShapeDtypeStruct(shape, self.cache_dtype)
        results = [
            buffer,
            buffer,
            jax.ShapeDtypeStruct((batch, count, total - 2 * kv_heads, self.head_dim), jnp.float32),
        ]
        operands = jax.tree.leaves((cache, starts, heads, rotation))
        keys, values, queries = self.call_all(operands, results, aliases={0: 0, 1: 1} if self.appends else None)
        return queries, KeyValues(keys=keys, values=values)

    def emit(self, frame: Frame) -> None:
        keys, shape = frame.result("keys", self.cache_dtype, None, None, None, self.head_dim)
        batch, kv_heads, capacity, _ = shape
        values, _ = frame.result("values", self.cache_dtype, *shape)
        queries, (_, count, query_heads, _) = frame.result("queries", np.float32, batch, None, None, self.head_dim)
        starts = None
        if self.appends:
            for name, result in (("keys", keys), ("values", values)):
                given, _ = frame.operand(name, self.cache_dtype, *shape)
                frame.require(given.address.equals(result.address), f"`{name}` must be written in place")
            starts, _ = frame.operand("starts", np.int32, batch)
        total = query_heads + 2 * kv_heads
        heads, _ = frame.operand("heads", np.float32, batch, count, total, self.head_dim)
        if self.pairs:
            cos, sin = (frame.operand(name, np.float32, batch, count, self.pairs)[0] for name in ("cos", "sin"))

        @each_row(frame, batch * count, total * self.head_dim)
        def split(row: Value) -> None:
            sequence, position = divmod(row, count)
            turn = (cos + row * self.pairs, sin + row * self.pairs) if self.pairs else None
            source = heads + row * total * self.head_dim
            for head in loop(0, query_heads):
                self._copy(source + head * self.head_dim, queries + (row * query_heads + head) * self.head_dim, turn)
            slot = position if starts is None else (starts + sequence).load().astype(np.int64) + position
            with when((slot >= 0) & (slot < capacity)):
                for head in loop(0, kv_heads):
                    target = ((sequence * kv_heads + head) * capacity + slot) * self.head_dim
                    self._copy(source + (query_heads + head) * self.head_dim, keys + target, turn)
                    self._copy(source + (query_heads + kv_heads + head) * self.head_dim, values + target, None)

    def _copy(self, source: Pointer, target: Pointer, turn: tuple[Pointer, Pointer] | None) -> None:
        def store(at: int, features: Value, count: int) -> None:
            store_some(target + at, narrow(features, target.dtype), count)

        if turn is not None:
            for at in range(0, self.pairs, LANES):
                parts = (source, source + self.pairs, *turn)
                first, second, cos, sin = (load_some(part + at, self.pairs - at) for part in parts)
                store(at, first * cos - second * sin, self.pairs - at)
                store(at + self.pairs, second * cos + first * sin, self.pairs - at)
        for at in range(0 if turn is None else 2 * self.pairs, self.head_dim, LANES):
            store(at, load_some(source + at, self.head_dim - at), self.head_dim - at)
