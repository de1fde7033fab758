"""The operands of attention, and the rules that both of its kernels follow."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Pointer
from jquant_kernels.cpu.codegen.values import Value, constant, maximum, minimum, where
from jquant_kernels.cpu.codegen.vectors import load_some, tanh, widen, zeros
from jquant_kernels.keyvalues import AttentionOptions, KeyValues

# The running maximum starts here, not at minus infinity, so that a query that sees nothing stays finite.
LOWEST_SCORE = float(np.finfo(np.float32).min)
# Further than any two slots lie apart.
_UNLIMITED = 1 << 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Handler):
    head_dim: int
    cache_dtype: np.dtype
    has_bias: bool
    has_soft_cap: bool
    packed: bool = False

    @property
    def vectors(self) -> int:
        """How many hold one head."""
        return -(-self.head_dim // LANES)

    def scratch(self, cache: KeyValues) -> Sequence[jax.ShapeDtypeStruct]:
        return ()

    def __call__(
        self, queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None, options: AttentionOptions
    ) -> jax.Array:
        operands = [
            queries.astype(jnp.float32),
            cache.keys,
            cache.key_scale,
            cache.values,
            cache.value_scale,
            ends,
            bias,
        ]
        result = self.call(
            operands,
            [jax.ShapeDtypeStruct(queries.shape, jnp.float32), *self.scratch(cache)],
            ahead=np.int64(0 if options.causal else _UNLIMITED),
            scale=np.float32(options.scale),
            soft_cap=np.float32(options.soft_cap or 0),
            window=np.int64(_UNLIMITED if options.window is None else min(options.window, _UNLIMITED)),
        )
        return result.astype(queries.dtype)


class CacheBuffer:
    """Keys or values. Slots are numbered through all sequences and heads."""

    def __init__(self, frame: Frame, name: str, kernel: Attention, *shape: Value | None) -> None:
        self.kernel = kernel
        self.data, (*self.shape, _) = frame.operand(name, kernel.cache_dtype, *shape, kernel.head_dim)
        has_scale = kernel.cache_dtype == np.int8
        self.scale = frame.operand(f"scale of {name}", np.float32, *self.shape)[0] if has_scale else None

    def read(self, slot: Value, vectors: range | None = None) -> list[Value]:
        """A slot in float32, filled up with zeros to whole vectors."""
        isa, head_dim = self.kernel.isa, self.kernel.head_dim
        source = self.data + slot * head_dim
        starts = [at * LANES for at in vectors or range(self.kernel.vectors)]
        values = [widen(isa, load_some(source + start, head_dim - start)) for start in starts]
        return values if self.scale is None else [each * (self.scale + slot).load() for each in values]

    def prefetch(self, slot: Value) -> None:
        for offset in range(0, self.kernel.head_dim, CACHE_LINE // self.data.dtype.itemsize):
            (self.data + slot * self.kernel.head_dim + offset).prefetch()


class Problem:
    """One call's operands.

    Attributes:
        queries_per_head: how many queries read one key head: each of its query heads, at each of the `T` positions.
    """

    def __init__(self, frame: Frame, kernel: Attention) -> None:
        self.kernel = kernel
        self.ahead = frame.attribute("ahead", np.int64)
        self.scale, self.soft_cap = frame.attribute("scale", np.float32), frame.attribute("soft_cap", np.float32)
        self.window = frame.attribute("window", np.int64)
        self.queries, shape = frame.operand("queries", np.float32, None, None, None, kernel.head_dim)
        self.batch, self.count, self.heads, _ = shape
        self.keys = CacheBuffer(frame, "keys", kernel, self.batch, None, None)
        self.values = CacheBuffer(frame, "values", kernel, *self.keys.shape)
        _, self.kv_heads, self.capacity = self.keys.shape
        frame.require((self.heads % self.kv_heads).equals(0), "the key heads must divide the query heads")
        frame.require(self.capacity < 1 << 31, "the cache has too many slots")
        self.ends, _ = frame.operand("ends", np.int32, self.batch, *((self.count, 2) if kernel.packed else ()))
        bias_shape = (self.batch, self.heads, self.count, self.capacity)
        self.bias = frame.operand("bias", np.float32, *bias_shape)[0] if kernel.has_bias else None
        self.out, _ = frame.result("out", np.float32, *shape)
        self.group = self.heads // self.kv_heads
        self.queries_per_head = self.count * self.group

    def query(self, key_head: Value, number: Value | int) -> "Query":
        """Key heads are numbered through all sequences. Numbers past the last query repeat it."""
        sequence, kv_head = divmod(key_head, self.kv_heads)
        position, member = divmod(minimum(number, self.queries_per_head - 1), self.group)
        head = kv_head * self.group + member
        offset = ((sequence * self.count + position) * self.heads + head) * self.kernel.head_dim
        start: Value | int
        if self.kernel.packed:
            span = self.ends + 2 * (sequence * self.count + position)
            start, end = ((span + at).load().astype(np.int64) for at in range(2))
            slot = position
        else:
            start, end = 0, (self.ends + sequence).load().astype(np.int64)
            slot = end - self.count + position
        filled = maximum(minimum(end, self.capacity), 0)
        bias_row = (sequence * self.heads + head) * self.count + position
        return Query(
            source=self.queries + offset,
            target=self.out + offset,
            bias=None if self.bias is None else self.bias + bias_row * self.capacity,
            first=minimum(maximum(maximum(slot - self.window + 1, start), 0), filled),
            end=minimum(maximum(slot + self.ahead + 1, 0), filled),
        )

    def score(self, products: Value, bias: Value | None, is_visible: Value) -> Value:
        """From the products of keys and scaled queries."""
        if self.kernel.has_soft_cap:
            products = tanh(products * (1 / self.soft_cap)) * self.soft_cap
        return where(is_visible, products if bias is None else products + bias, -math.inf)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Query:
    """It sees the slots from `first` up to `end`. Both lie within the cache, and fall only if queries are packed."""

    source: Pointer
    target: Pointer
    bias: Pointer | None
    first: Value
    end: Value


def lowest_scores() -> Value:
    return constant(LOWEST_SCORE, np.float32, LANES)


def normalizer(total: Value) -> Value:
    """Turns weights into probabilities. A query that sees nothing gives zeros."""
    return where(total.equals(0), zeros(), 1 / total)
