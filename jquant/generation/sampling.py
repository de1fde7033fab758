"""Picks the next token from logits."""

import jax
import jax.numpy as jnp
from jax import lax


def sample(logits: jax.Array, key: jax.Array, temperature: jax.Array, top_k: int, top_p: jax.Array) -> jax.Array:
    """One token for each row of `logits` `[B, V]`. A `top_k` of 0 keeps the whole vocabulary."""
    tokens = None
    if 0 < top_k < logits.shape[-1]:
        logits, tokens = lax.top_k(logits, top_k)
    logits = (logits - logits.max(-1, keepdims=True)) / temperature
    logits = lax.cond(top_p < 1, _nucleus, lambda logits, _: logits, logits, top_p)
    picks = jax.random.categorical(key, logits, mode="low")
    return picks if tokens is None else jnp.take_along_axis(tokens, picks[:, None], -1)[:, 0]


def _nucleus(logits: jax.Array, top_p: jax.Array) -> jax.Array:
    """Keeps the likeliest tokens whose probabilities reach `top_p`.

    Positive floats are ordered like their bits, so the cut is found a bit at a time, which is far cheaper than a sort.
    """
    probabilities = jax.nn.softmax(logits)
    bits = lax.bitcast_convert_type(probabilities, jnp.int32)

    def refine(step: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (1 << (29 - step))
        mass = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True)
        return jnp.where((mass >= top_p) & (mass > 0), higher, cut)

    cut = lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[:, :1]))
    return jnp.where(bits >= cut, logits, -jnp.inf)
