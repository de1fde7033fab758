"""What serves a call that has no kernel of ours, where the reference as it stands would take too much memory."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels import reference
from jquant_kernels.dispatch.backends import is_on_hardware, unpack
from jquant_kernels.dispatch.routing import in_tiles, rows_per_tile
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray

# 128 MiB of float32 scores.
_MOST_SCORES = 1 << 25


def tiled_matmul(tiles: jax.Array, weight: QArray | jax.Array, experts: jax.Array) -> jax.Array:
    if tiles.shape[1] == 1 and (tile_rows := rows_per_tile(len(tiles), weight.shape[0])) > 1:
        # These rows were left for a kernel to sort, and each would dequantize its expert.
        return in_tiles(tiled_matmul, tile_rows, tiles[:, 0], weight, jnp.maximum(experts, 0))[:, None]

    # Rematerialized, or the backward pass would keep a float matrix for every tile.
    @jax.checkpoint
    def one(tile_and_expert: tuple[jax.Array, jax.Array]) -> jax.Array:
        tile, expert = tile_and_expert
        if isinstance(weight, QArray):
            return reference.matmul(tile, unpack(lax.stop_gradient(weight).expert(expert)), dtype=tile.dtype)
        return reference.float_matmul(tile, weight[expert], True).astype(tile.dtype)

    return lax.map(one, (tiles, experts))


def attention(
    queries: jax.Array, cache: KeyValues, ends: jax.Array, bias: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    """`reference.attention` for a block of queries at a time, so that the scores never all exist at once."""
    batch, count, heads, _ = queries.shape
    blocks = -(-count // max(1, _MOST_SCORES // max(1, batch * heads * cache.capacity)))
    if blocks <= 1:
        return reference.attention(queries, cache, ends, bias, options)
    size = -(-count // blocks)
    keys, values = reference.read_cache(cache, queries.dtype)

    @jax.checkpoint
    def attend(rows: jax.Array) -> jax.Array:
        mask = reference.cache_mask(rows - count, ends, cache.capacity, options)
        part = None if bias is None else bias[:, :, rows]
        return reference.masked_attention(queries[:, rows], keys, values, mask, options, part)

    mixed = lax.map(attend, jnp.minimum(jnp.arange(blocks * size), count - 1).reshape(blocks, size))
    return lax.collapse(mixed.swapaxes(0, 1), 1, 3)[:, :count]


def suits_cudnn(queries: jax.Array, options: AttentionOptions) -> bool:
    """cuDNN must be asked for its version, so it needs a real GPU. The self-check finds its finer limits."""
    return (
        is_on_hardware("gpu")
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and queries.shape[1] > 1
        and queries.shape[3] in range(8, 129, 8)
        and options.soft_cap is None
        # The self-check runs on one device, and so says nothing of how JAX would partition this.
        and jax.sharding.get_abstract_mesh().size <= 1
    )


def jax_attention(
    queries: jax.Array,
    cache: KeyValues,
    ends: jax.Array,
    bias: None,
    options: AttentionOptions,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """JAX's own attention. Its causal option cannot place the queries in the middle of a cache, so it gets a mask."""
    keys, values = (buffer.swapaxes(1, 2) for buffer in reference.read_cache(cache, queries.dtype))
    mask = reference.cache_mask(jnp.arange(-queries.shape[1], 0), ends, cache.capacity, options)
    # A row of padding sees nothing, and must still come out finite.
    mask |= ~mask.any(-1, keepdims=True)
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=mask[:, None], scale=options.scale, implementation=implementation
    )
