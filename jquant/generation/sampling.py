"""Draws the next token from logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.generation.selection import first_largest, largest, pick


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
        """One token for each row of `logits` `[R, V]`.

        A token's noise does not depend on its rank, so two models that nearly agree mostly draw the same token.
        """
        key, (rows, vocabulary) = self._key(step), logits.shape
        if not 0 < self.top_k < vocabulary:
            return first_largest(self._truncated(logits) + jax.random.gumbel(key, logits.shape, mode="low"))
        logits, tokens = largest(logits, self.top_k)
        noise = jnp.vectorize(lambda index: jax.random.gumbel(jax.random.fold_in(key, index), mode="low"))
        drawn = self._truncated(logits) + noise(tokens + np.arange(rows)[:, None] * vocabulary)
        return pick(tokens, drawn.argmax(1, keepdims=True))[:, 0]

    def warp(self, logprobs: jax.Array, fewest: int) -> jax.Array:
        """What beam search sums: `logprobs` over the temperature, of the `fewest` likeliest and any others left."""
        top_k = min(max(self.top_k, fewest), logprobs.shape[1])
        tops, _ = largest(logprobs, top_k)
        left = jnp.where(logprobs < tops[:, -1:], -jnp.inf, logprobs) if self.top_k else logprobs
        is_cut = jnp.isneginf(self._truncated(left)) & (logprobs < tops[:, min(fewest, top_k) - 1, None])
        return jnp.where(is_cut, -jnp.inf, logprobs / self.temperature)

    def several(self, scores: jax.Array, count: int, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`count` of each row's `scores`, drawn without replacement and put in falling order, and their indices."""
        _, drawn = largest(scores + jax.random.gumbel(self._key(step), scores.shape, mode="low"), count)
        scores, order = largest(pick(scores, drawn), count)
        return scores, pick(drawn, order)

    def _key(self, step: jax.Array) -> jax.Array:
        return jax.random.fold_in(_as_key(self.key), step)

    def _truncated(self, logits: jax.Array) -> jax.Array:
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_p is not None:
            logits = _nucleus(logits, self.top_p)
        if self.min_p is not None:
            logits = jnp.where(logits >= jnp.log(self.min_p), logits, -jnp.inf)
        return logits


@jax.jit
def nth_seed(key_or_seed: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(_as_key(key_or_seed), index), dtype=jnp.uint32)


def _as_key(key_or_seed: jax.Array) -> jax.Array:
    is_seed = key_or_seed.shape == () and jnp.issubdtype(key_or_seed.dtype, jnp.integer)
    return jax.random.key(key_or_seed) if is_seed else key_or_seed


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
