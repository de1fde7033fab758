"""The matmul of a mixture of experts, which reads only the experts that were chosen."""

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels import reference
from jquant_kernels.dispatch import selection
from jquant_kernels.dispatch.backends import unpack
from jquant_kernels.dispatch.dense import check_operands
from jquant_kernels.dispatch.selection import Call
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import QArray

_LARGEST_TILE = 128


def tiled_matmul_call(tiles: jax.Array, weight: QArray, experts: jax.Array, may_round: bool) -> Call:
    return Call(
        operation="tiled_matmul",
        backend=weight.layout.backend,
        operands=(tiles, weight, experts),
        candidates=lambda backend: backend.tiled_matmul(tiles, weight, may_round),
        fallback=_tiled_matmul_in_xla,
    )


@functools.partial(jax.jit, static_argnames="activations")
def expert_matmul(
    x: jax.Array, weight: QArray | jax.Array, experts: jax.Array, *, activations: Literal["auto", "float"] = "auto"
) -> jax.Array:
    """Multiplies each row of `x` `[..., K]` by the matrix of `weight` `[E, N, K]` that `experts` `[...]` names.

    An expert that does not exist gives a row of NaN.
    """
    check_operands(x, weight.shape, ndim=3, activations=activations)
    if experts.shape != x.shape[:-1] or not jnp.issubdtype(experts.dtype, jnp.integer):
        raise OperandError(f"experts is {experts.dtype} {experts.shape}; expected integers of shape {x.shape[:-1]}.")
    shape = (*experts.shape, weight.shape[1])
    if x.size == 0:
        return jnp.zeros(shape, x.dtype)
    rows, experts = x.reshape(-1, x.shape[-1]), experts.reshape(-1).astype(jnp.int32)
    in_range = jnp.clip(experts, 0, weight.shape[0] - 1)
    if isinstance(weight, QArray) and weight.order is not None:
        rows = jnp.take_along_axis(rows, weight.order[in_range], axis=1)
        weight = dataclasses.replace(weight, order=None)

    def kernel(tiles: jax.Array, tile_experts: jax.Array, weight: QArray | jax.Array) -> jax.Array:
        if isinstance(weight, QArray):
            return selection.run(tiled_matmul_call(tiles, weight, tile_experts, activations == "auto"))
        return _tiled_matmul_in_xla(tiles, weight, tile_experts)

    multiply = differentiated_as(
        batched_by_rows(kernel, 2), lambda tiles, experts, weight: _tiled_matmul_in_xla(tiles, weight, experts)
    )
    tile_rows = min(_LARGEST_TILE, 1 << max(0, (len(rows) // weight.shape[0]).bit_length() - 1))
    if tile_rows == 1:
        result = multiply(rows[:, None], in_range, weight)[:, 0]
    else:
        places, tile_experts = _sort_into_tiles(in_range, weight.shape[0], tile_rows)
        tiles = jnp.zeros((len(tile_experts) * tile_rows, rows.shape[1]), x.dtype).at[places].set(rows)
        result = lax.collapse(multiply(tiles.reshape(-1, tile_rows, rows.shape[1]), tile_experts, weight), 0, 2)[places]
    return jnp.where((in_range == experts)[:, None], result, jnp.nan).reshape(shape)


def _sort_into_tiles(experts: jax.Array, count: int, tile_rows: int) -> tuple[jax.Array, jax.Array]:
    """Each row's place among tiles that hold one expert each, and each tile's expert, or -1."""
    chosen = experts[:, None] == jnp.arange(count)
    rank = jnp.where(chosen, jnp.cumsum(chosen, axis=0) - 1, 0).sum(1)
    tiles = -(-chosen.sum(0) // tile_rows)
    places = (jnp.cumsum(tiles) - tiles)[experts] * tile_rows + rank
    most_tiles = (len(experts) + count * (tile_rows - 1)) // tile_rows
    return places, jnp.full(most_tiles, -1, jnp.int32).at[places // tile_rows].set(experts)


def _tiled_matmul_in_xla(tiles: jax.Array, weight: QArray | jax.Array, experts: jax.Array) -> jax.Array:
    # Rematerialized, or the backward pass would keep a float matrix for every tile.
    @jax.checkpoint
    def one(tile_and_expert: tuple[jax.Array, jax.Array]) -> jax.Array:
        tile, expert = tile_and_expert
        if isinstance(weight, QArray):
            return reference.matmul(tile, unpack(lax.stop_gradient(weight).expert(expert)), dtype=tile.dtype)
        return reference.float_matmul(tile, weight[expert], True).astype(tile.dtype)

    return lax.map(one, (tiles, experts))
