"""Plain `jax.numpy` definitions of every operation: what kernels are tested against, and what serves when they decline.

Weights are in the portable layout. Sums are float32; with float32 inputs, so is everything else.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jquant_kernels.bits import unpack_bits
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import FunctionName, Nonlinearity, Normalization, Rotation

# Accelerators would otherwise multiply float32 operands at a lower precision.
_EXACT = lax.Precision.HIGHEST
_FUNCTIONS: dict[FunctionName, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "identity": lambda x: x,
    # GPU kernels cannot hold the custom gradient of `jax.nn.relu`.
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def code_values(weight: QArray) -> jax.Array:
    """The float32 value of each code `[..., N, K]`, before zeros and scales."""
    format = weight.format
    codes = jnp.asarray(unpack_bits(weight.codes, format.bits, weight.shape[-1]))
    if weight.table is not None:
        return jnp.asarray(weight.table)[codes]
    if format.kind != "int":
        return lax.bitcast_convert_type(codes, jnp.dtype(format.kind)).astype(jnp.float32)
    return codes.astype(jnp.float32) - (0 if format.zero else 1 << (format.bits - 1))


def dequantize(weight: QArray) -> jax.Array:
    """Float32 `[..., N, K]`, with columns as stored: `order` is not applied."""
    format = weight.format
    axis = weight.ndim - (1 if format.group_axis == "input" else 2)

    def per_weight(per_group: jax.Array) -> jax.Array:
        per_group = jnp.asarray(per_group).astype(jnp.float32)
        if per_group.shape[axis] == 1 or format.group_size is None:
            return per_group
        return lax.slice_in_dim(jnp.repeat(per_group, format.group_size, axis), 0, weight.shape[axis], axis=axis)

    values, scale = code_values(weight), per_weight(weight.scale)
    if weight.zero is None:
        return values * scale
    zero = per_weight(weight.zero)
    return (values - zero) * scale if format.zero == "point" else values * scale - zero


def take_rows(weight: QArray, rows: jax.Array) -> QArray:
    """The given rows `[M]` of a matrix."""
    format, groups = weight.format, rows
    if format.group_axis == "output":
        groups = rows // (format.group_size or weight.shape[0])
        format = dataclasses.replace(format, group_size=1)
    scale, zero = jax.tree.map(lambda leaf: jnp.asarray(leaf)[groups], (weight.scale, weight.zero))
    codes, shape = jnp.asarray(weight.codes)[rows], (rows.shape[0], weight.shape[1])
    return dataclasses.replace(weight, codes=codes, scale=scale, zero=zero, format=format, shape=shape)


def lookup(table: QArray, ids: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return dequantize(take_rows(table, ids)).astype(dtype)


def float_matmul(x: jax.Array, weight: jax.Array, transposed: bool) -> jax.Array:
    """Float32 `x @ weight`, or `x @ weight.T`, with the weight read in the dtype of `x`."""
    equation = "...k,nk->...n" if transposed else "...k,kn->...n"
    return jnp.einsum(equation, x, weight.astype(x.dtype), precision=_EXACT, preferred_element_type=jnp.float32)


def matmul(
    x: jax.Array,
    weight: QArray,
    x_scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """`(x * x_scale) @ weight.T + bias`, for `x` `[M, K]`."""
    format = weight.format
    x = x.astype(dtype)
    if format.group_size is None and format.group_axis == "input" and not format.zero and format.bits <= 8:
        # With the scale on the sums, XLA fuses the cast into the product on accelerators and copies no weights.
        y = float_matmul(x, code_values(weight), True) * weight.scale[:, 0].astype(jnp.float32)
    else:
        y = float_matmul(x, dequantize(weight), True)
    if x_scale is not None:
        y *= x_scale
    return (y if bias is None else y + bias).astype(dtype)


def normalize(x: jax.Array, norm: Normalization, axis: int = -1, where: jax.Array | None = None) -> jax.Array:
    """Statistics run along `axis`, over the elements that `where` selects."""
    return normalize_by(functools.partial(jnp.mean, axis=axis, keepdims=True, where=where), x.astype(jnp.float32), norm)


def normalize_by(mean: Callable[[jax.Array], jax.Array], x: jax.Array, norm: Normalization) -> jax.Array:
    if norm.centered:
        x -= mean(x)
    x = x * lax.rsqrt(mean(jnp.square(x)) + norm.epsilon) * norm.scale
    return x if norm.bias is None else x + norm.bias


def activate(x: jax.Array, nonlinearity: Nonlinearity) -> jax.Array:
    return activate_parts(jnp.split(x.astype(jnp.float32), nonlinearity.parts, axis=-1), nonlinearity)


def activate_parts(parts: list[jax.Array], nonlinearity: Nonlinearity) -> jax.Array:
    return math.prod(parts[1:], start=_FUNCTIONS[nonlinearity.function](parts[0]))


def rotate(heads: jax.Array, rotation: Rotation) -> jax.Array:
    """`heads` is `[B, T, H, head_dim]`."""
    cos, sin, pairs = rotation.cos[:, :, None], rotation.sin[:, :, None], rotation.cos.shape[2]
    first, second, rest = jnp.split(heads, (pairs, 2 * pairs), axis=-1)
    return jnp.concatenate([*turn(first, second, cos, sin), rest], -1, heads.dtype)


def turn(first: jax.Array, second: jax.Array, cos: jax.Array, sin: jax.Array) -> tuple[jax.Array, jax.Array]:
    return first * cos - second * sin, second * cos + first * sin


def add_slices(terms: jax.Array, axis: int = 0) -> jax.Array:
    """The sum along a short axis. XLA fuses additions with their neighbours, but gives a reduction its own launch."""
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=axis))


def round_rows(x: jax.Array, dtype: DTypeLike, scale: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Rounds `x` to int8 or fp8. Gives the codes and a float32 scale `[..., 1]`: each row's own, or the one given."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    limits = jnp.iinfo(dtype) if is_integer else jnp.finfo(dtype)
    x = x.astype(jnp.float32)
    if scale is None:
        scale = jnp.maximum(jnp.abs(x).max(-1, keepdims=True) / float(limits.max), jnp.finfo(jnp.float32).tiny)
    scale = jnp.broadcast_to(jnp.asarray(scale, jnp.float32), (*x.shape[:-1], 1))
    # An unclipped cast to fp8 would give NaN.
    clipped = jnp.clip(x / scale, float(limits.min), float(limits.max))
    return (jnp.rint(clipped) if is_integer else clipped).astype(dtype), scale


def saturate(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` in `dtype`, held within the range of float16 if that is the dtype."""
    if dtype == jnp.float16:
        largest = float(jnp.finfo(jnp.float16).max)
        x = jnp.clip(x.astype(jnp.float32), -largest, largest)
    return x.astype(dtype)


def append(buffer: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
    """Writes `new` `[B, T, kv_heads, ...]` into `buffer` `[B, kv_heads, S, ...]`, from slot `starts[b]` on.

    Slots outside the buffer are dropped, and values beyond float16's range saturate.
    """
    batch, count = new.shape[:2]
    slots = starts[:, None] + jnp.arange(count)
    target = buffer.at[jnp.arange(batch)[:, None], :, slots]
    return target.set(saturate(new, buffer.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)


def visible(query_slots: jax.Array, key_slots: jax.Array, options: AttentionOptions) -> jax.Array:
    """`[..., T, S]`: which keys `[..., S]` each query `[..., T]` may see."""
    behind = query_slots[..., :, None] - key_slots[..., None, :]
    seen = behind >= 0 if options.causal else jnp.ones(behind.shape, bool)
    return seen if options.window is None else seen & (behind < options.window)


def masked_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: jax.Array,
    options: AttentionOptions,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Attention of `queries` `[B, T, H, D]` over `[B, kv_heads, S, D]` under `mask` `[B, T, S]`.

    `bias` is `[B or 1, H, T, S]`. Neighbouring query heads share a key head.
    """
    batch, count, heads, _ = queries.shape
    grouped = queries.reshape(batch, count, keys.shape[1], -1, queries.shape[-1])
    scores = jnp.einsum("btkgd,bksd->bkgts", grouped, keys, precision=_EXACT, preferred_element_type=jnp.float32)
    scores *= options.scale
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if bias is not None:
        scores += bias.reshape(bias.shape[0], *scores.shape[1:])
    # A finite floor keeps the rows of padding, which see nothing, free of NaN.
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min))
    mixed = jnp.einsum(
        "bkgts,bksd->btkgd", weights.astype(values.dtype), values, precision=_EXACT, preferred_element_type=jnp.float32
    )
    return mixed.reshape(batch, count, heads, -1).astype(queries.dtype)


def attention(
    queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    """Attention over the first `ends[b]` slots of a cache; the `T` queries stand at the slots just before `ends[b]`.

    `ends` may pass the capacity. A query that sees no slot gives finite values of no meaning.
    """
    keys, values = read_cache(cache, queries.dtype)
    mask = cache_mask(jnp.arange(-queries.shape[1], 0), ends, cache.capacity, options)
    return masked_attention(queries, keys, values, mask, options, bias)


def read_cache(cache: KeyValues, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    def read(buffer: jax.Array, scale: jax.Array | None) -> jax.Array:
        return (buffer if scale is None else buffer * scale[..., None]).astype(dtype)

    return read(cache.keys, cache.key_scale), read(cache.values, cache.value_scale)


def cache_mask(offsets: jax.Array, ends: jax.Array, capacity: int, options: AttentionOptions) -> jax.Array:
    """`[B, T, S]`: the filled slots that the queries at `ends[b] + offsets[t]` see."""
    slots = jnp.arange(capacity)
    if options.packed:
        own = ends.shape[1] + offsets
        return visible(own, slots, options) & (ends[:, own, :1] <= slots) & (slots < ends[:, own, 1:])
    return visible(ends[:, None] + offsets, slots, options) & (slots < ends[:, None, None])
