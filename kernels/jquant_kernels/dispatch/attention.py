"""Writing to a key/value cache and attending over its filled part."""

import functools

import jax
import jax.numpy as jnp

from jquant_kernels import reference
from jquant_kernels.dispatch import selection
from jquant_kernels.dispatch.backends import resolve_backend
from jquant_kernels.dispatch.selection import Call
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.keyvalues import AttentionOptions, KeyValues


def attention_call(
    queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None, options: AttentionOptions, name: str
) -> Call:
    return Call(
        operation="attention",
        backend=resolve_backend(name),
        operands=(queries, cache, ends, bias),
        candidates=lambda backend: backend.attention(queries, cache, options, bias),
        fallback=functools.partial(reference.attention, options=options),
    )


@functools.partial(jax.jit, static_argnames="backend")
def append(
    cache: KeyValues, keys: jax.Array, values: jax.Array, starts: jax.Array, *, backend: str = "auto"
) -> KeyValues:
    """Writes `keys` and `values` `[B, T, kv_heads, head_dim]` from slot `starts[b]` on, dropping what does not fit."""
    batch, kv_heads, _, head_dim = cache.keys.shape
    expected = (batch, *keys.shape[1:2], kv_heads, head_dim)
    if keys.shape != expected or values.shape != expected or starts.shape != (batch,):
        raise OperandError(
            f"Keys {keys.shape}, values {values.shape} and starts {starts.shape} do not fit a cache {cache.keys.shape}."
        )
    starts = starts.astype(jnp.int32)

    def kernel(buffer: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
        call = Call(
            operation="append",
            backend=resolve_backend(backend),
            operands=(buffer, new, starts),
            candidates=lambda backend: backend.append(buffer, new),
            fallback=reference.append,
        )
        return selection.run(call)

    def write(buffer: jax.Array, scale: jax.Array | None, new: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if scale is not None:
            new, new_scale = reference.round_rows(new, buffer.dtype)
            scale = reference.append(scale, new_scale[..., 0], starts)
        return differentiated_as(batched_by_rows(kernel, 3), reference.append)(buffer, new, starts), scale

    all_keys, key_scale = write(cache.keys, cache.key_scale, keys)
    all_values, value_scale = write(cache.values, cache.value_scale, values)
    return KeyValues(keys=all_keys, values=all_values, key_scale=key_scale, value_scale=value_scale)


@functools.partial(jax.jit, static_argnames=("options", "backend"))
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
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    if queries.ndim != 4 or queries.shape[::3] != (batch, head_dim) or queries.shape[2] % kv_heads:
        raise OperandError(f"Queries of shape {queries.shape} do not fit a cache of shape {cache.keys.shape}.")
    if cache.values.shape != cache.keys.shape or ends.shape != (batch,):
        raise OperandError(f"Values {cache.values.shape} and ends {ends.shape} do not fit keys {cache.keys.shape}.")
    if bias is not None:
        expected = (batch, queries.shape[2], queries.shape[1], capacity)
        if bias.shape not in (expected, (1, *expected[1:])):
            raise OperandError(f"The bias has shape {bias.shape}; expected {expected}, or a batch of 1.")
        bias = jnp.broadcast_to(bias.astype(jnp.float32), expected)

    def kernel(queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None) -> jax.Array:
        return selection.run(attention_call(queries, cache, ends, bias, options, backend))

    attend = differentiated_as(batched_by_rows(kernel, 4), functools.partial(reference.attention, options=options))
    return attend(queries, cache, ends.astype(jnp.int32), bias)
