"""Finds the largest of a vocabulary's logits.

XLA's `argmax` and `top_k` look at one value at a time on CPU, while its `max` is vectorized. So they are given only the
maxima of blocks, and then the blocks that won.
"""

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK = 128


def first_largest(values: jax.Array) -> jax.Array:
    """`argmax` of `values` `[R, V]`, which finds a NaN or an infinity if there is one."""
    blocks = _blocks(values)
    block = _maxima(blocks).argmax(1)
    return block * _BLOCK + _pick_blocks(blocks, block[:, None]).argmax(1)


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `count` largest of `values` `[R, V]` in falling order, and their indices."""
    width = values.shape[1]
    if width < 4 * count * _BLOCK:
        # XLA sorts the whole axis if it can merge a later slice into the selection. On a mesh it aborts if one barrier
        # holds both results.
        found, indices = map(lax.optimization_barrier, lax.top_k(values, count))
        return found, indices
    blocks = _blocks(values)
    _, winners = largest(_maxima(blocks), count)
    found, places = largest(_pick_blocks(blocks, winners), count)
    return found, jnp.minimum(pick(winners, places // _BLOCK) * _BLOCK + places % _BLOCK, width - 1)


def pick(values: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, indices, axis=1, mode="promise_in_bounds")


def _blocks(values: jax.Array) -> jax.Array:
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(values), -1, _BLOCK)


def _maxima(blocks: jax.Array) -> jax.Array:
    # The vectorized `max` passes over a NaN.
    return jnp.where(jnp.isnan(blocks), jnp.inf, blocks).max(2)


def _pick_blocks(blocks: jax.Array, indices: jax.Array) -> jax.Array:
    return pick(blocks, indices[..., None]).reshape(len(blocks), -1)
