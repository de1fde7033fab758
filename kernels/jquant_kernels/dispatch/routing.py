"""Sorts rows into tiles that hold one expert each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_LARGEST_TILE = 128


def rows_per_tile(rows: int, experts: int) -> int:
    return min(_LARGEST_TILE, 1 << max(0, (rows // experts).bit_length() - 1))


def in_tiles(
    multiply: Callable[..., jax.Array], tile_rows: int, rows: jax.Array, weight: Any, experts: jax.Array
) -> jax.Array:
    """Each row's result from `multiply(tiles, weight, tile_experts)`. `experts` exist, or are -1 in tiles of 1."""
    if tile_rows == 1:
        return multiply(rows[:, None], weight, experts)[:, 0]
    places, tile_experts = _sort_into_tiles(experts, weight.shape[0], tile_rows)
    tiles = jnp.zeros((len(tile_experts) * tile_rows, rows.shape[1]), rows.dtype).at[places].set(rows)
    return lax.collapse(multiply(tiles.reshape(-1, tile_rows, rows.shape[1]), weight, tile_experts), 0, 2)[places]


def _sort_into_tiles(experts: jax.Array, count: int, tile_rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's place among tiles that hold one expert each, and each tile's expert, or -1."""
    chosen = experts[:, None] == jnp.arange(count)
    rank = jnp.where(chosen, jnp.cumsum(chosen, axis=0) - 1, 0).sum(1)
    tiles = -(-chosen.sum(0) // tile_rows)
    places = (jnp.cumsum(tiles) - tiles)[experts] * tile_rows + rank
    most_tiles = (len(experts) + count * (tile_rows - 1)) // tile_rows
    return places, jnp.full(most_tiles, -1, jnp.int32).at[places // tile_rows].set(experts)
