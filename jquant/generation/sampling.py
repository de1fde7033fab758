"""Draws the next token from logits."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampler:
    """Attributes:
    key: a random key, or a seed for one.
    top_k: 0 keeps the whole vocabulary.
    """

    key: jax.Array
    temperature: jax.Array
    top_k: int = dataclasses.field(metadata={"static": True})
    top_p: jax.Array | None
    min_p: jax.Array | None

    def __call__(self, logits: jax.Array, step: jax.Array) -> jax.Array:
        """One token for each row of `logits` `[R, V]`."""
        tokens = None
        if 0 < self.top_k < logits.shape[-1]:
            logits, tokens = largest(logits, self.top_k)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_p is not None:
            logits = _nucleus(logits, self.top_p)
        if self.min_p is not None:
            logits = jnp.where(logits >= jnp.log(self.min_p), logits, -jnp.inf)
        is_seed = self.key.shape == () and jnp.issubdtype(self.key.dtype, jnp.integer)
        key = jax.random.fold_in(jax.random.key(self.key) if is_seed else self.key, step)
        picks = jax.random.categorical(key, logits, mode="low")
        return picks if tokens is None else jnp.take_along_axis(tokens, picks[:, None], -1)[:, 0]


def largest(values: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, behind a barrier: XLA sorts the whole axis if it can merge a later slice into the selection."""
    return lax.optimization_barrier(tuple(lax.top_k(values, count)))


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
