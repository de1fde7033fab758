"""Writing to a key/value cache and attending over its filled part."""

import functools

import jax
import jax.numpy as jnp

from jquant_kernels import reference
from jquant_kernels.dispatch import calls, fallbacks, selection
from jquant_kernels.dispatch.backends import resolve_backend
from jquant_kernels.dispatch.operands import as_int32, check_floats
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.keyvalues import AttentionOptions, KeyValues


def append(
    cache: KeyValues, keys: jax.Array, values: jax.Array, starts: jax.Array, *, backend: str = "auto"
) -> KeyValues:
    """Writes `keys` and `values` `[B, T, kv_heads, head_dim]` from slot `starts[b]` on, dropping what does not fit."""
    return _append(cache, keys, values, as_int32("starts", starts), backend)


@functools.partial(jax.jit, static_argnames="backend")
def _append(cache: KeyValues, keys: jax.Array, values: jax.Array, starts: jax.Array, backend: str) -> KeyValues:
    check_floats(keys=keys, values=values)
    check_append(cache, keys.shape, values.shape, starts.shape)

    def kernel(buffer: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
        return selection.run(calls.Append(backend=resolve_backend(backend), operands=(buffer, new, starts)))

    def write(buffer: jax.Array, scale: jax.Array | None, new: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if scale is not None:
            new, new_scale = reference.round_rows(new, buffer.dtype)
            scale = reference.append(scale, new_scale[..., 0], starts)
        return differentiated_as(batched_by_rows(kernel, 3), reference.append)(buffer, new, starts), scale

    all_keys, key_scale = write(cache.keys, cache.key_scale, keys)
    all_values, value_scale = write(cache.values, cache.value_scale, values)
    return KeyValues(keys=all_keys, values=all_values, key_scale=key_scale, value_scale=value_scale)


def attention(
    queries: jax.Array,
    cache: KeyValues,
    ends: jax.Array,
    options: AttentionOptions,
    *,
    bias: jax.Array | None = None,
    backend: str = "auto",
) -> jax.Array:
    """Attention of `queries` `[B, T, H, head_dim]` over the first `ends[b]` slots of `cache`.

    The queries stand at the `T` slots just before `ends[b]`. `bias` is `[B or 1, H, T, S]`.
    """
    return _attention(queries, cache, as_int32("ends", ends), bias, options, backend)


@functools.partial(jax.jit, static_argnames=("options", "backend"))
def _attention(
    queries: jax.Array,
    cache: KeyValues,
    ends: jax.Array,
    bias: jax.Array | None,
    options: AttentionOptions,
    backend: str,
) -> jax.Array:
    _check_cache(cache)
    check_floats(queries=queries)
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    if queries.ndim != 4 or queries.shape[::3] != (batch, head_dim) or queries.shape[2] % kv_heads:
        raise OperandError(f"Queries of shape {queries.shape} do not fit a cache of shape {cache.keys.shape}.")
    if options.packed and ends.shape != (*queries.shape[:2], 2):
        raise OperandError(f"ends has shape {ends.shape}; expected a first slot and an end for each packed query.")
    if not options.packed and ends.shape != (batch,):
        raise OperandError(f"ends has shape {ends.shape}; expected one for each of {batch} sequences.")
    if queries.size == 0:
        return queries
    if bias is not None:
        check_floats(bias=bias)
        expected = (batch, queries.shape[2], queries.shape[1], capacity)
        if bias.shape not in (expected, (1, *expected[1:])):
            raise OperandError(f"The bias has shape {bias.shape}; expected {expected}, or a batch of 1.")
        bias = jnp.broadcast_to(bias.astype(jnp.float32), expected)

    def kernel(queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None) -> jax.Array:
        operands, name = (queries, cache, ends, bias), resolve_backend(backend)
        rounds = options.may_round and name == "cpu"
        return selection.run(calls.Attention(backend=name, operands=operands, options=options, may_round=rounds))

    attend = differentiated_as(batched_by_rows(kernel, 4), functools.partial(fallbacks.attention, options=options))
    return attend(queries, cache, ends, bias)


def check_append(cache: KeyValues, keys: tuple[int, ...], values: tuple[int, ...], starts: tuple[int, ...]) -> None:
    """Takes the shapes of what is appended."""
    _check_cache(cache)
    batch, kv_heads, _, head_dim = cache.keys.shape
    expected = (batch, *keys[1:2], kv_heads, head_dim)
    if keys != expected or values != expected or starts != (batch,):
        raise OperandError(f"Keys {keys}, values {values} and starts {starts} do not fit a cache {cache.keys.shape}.")


def _check_cache(cache: KeyValues) -> None:
    if not isinstance(cache, KeyValues):
        raise OperandError(f"cache is a {type(cache).__name__}; expected KeyValues.")
    shape = cache.keys.shape
    if len(shape) != 4 or 0 in shape[1:] or cache.values.shape != shape:
        raise OperandError(f"Keys {shape} and values {cache.values.shape} must both be [B, kv_heads, S, head_dim].")
    for buffer, scale in ((cache.keys, cache.key_scale), (cache.values, cache.value_scale)):
        is_scaled = buffer.dtype == jnp.int8 and scale is not None and scale.shape == shape[:3]
        if not is_scaled and (scale is not None or not jnp.issubdtype(buffer.dtype, jnp.floating)):
            raise OperandError(
                f"A cache is float with no scales, or int8 with scales {shape[:3]}; see KeyValues.zeros."
            )
