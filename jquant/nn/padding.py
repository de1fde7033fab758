"""Moves padding behind the tokens, so that layers need a length for each sequence and no mask."""

import jax
import jax.numpy as jnp


def tokens_first(mask: jax.Array) -> jax.Array | None:
    """The order `[B, T]` that puts each row's tokens before its padding; None if nothing can move."""
    return None if mask.shape[1] == 1 else jnp.argsort(~mask, axis=1, stable=True)


def reorder(array: jax.Array, order: jax.Array | None) -> jax.Array:
    """`array` `[B, T, ...]` with each row in the given order."""
    return array if order is None else jax.vmap(lambda row, indices: row[indices])(array, order)


def length_mask(lengths: jax.Array, count: int) -> jax.Array:
    return jnp.arange(count) < lengths[:, None]


def zero_padding(x: jax.Array, lengths: jax.Array) -> jax.Array:
    """`x` `[B, T, ...]`, with zeros past each length."""
    return jnp.where(length_mask(lengths, x.shape[1]).reshape(*x.shape[:2], *(1,) * (x.ndim - 2)), x, 0)
