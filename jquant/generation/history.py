"""The tokens of each row so far, as the decode loop carries them and logits processors see them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.models.validation import is_traced

# Fills the slots past a row's length, and stands for a token that could not be picked.
NO_TOKEN = -1


def namespace(*values: Any) -> Any:
    """NumPy, unless a value is traced: outside `jit`, each JAX operation would compile for each shape."""
    return jnp if is_traced(*values) else np


def slots_from(tokens: jax.Array, starts: jax.Array, count: int) -> jax.Array:
    """`count` of each row of `tokens` from its own start, with `NO_TOKEN` for those outside it."""
    rows, slots = np.arange(len(tokens))[:, None], starts[:, None] + np.arange(count)
    return tokens.at[rows, slots].get(mode="fill", fill_value=NO_TOKEN, wrap_negative_indices=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class History:
    """`R` rows, one for each beam or sample; those of one prompt are adjacent.

    Attributes:
        tokens: `[R, S]`, the prompt without its padding, then the new tokens, then -1.
        lengths: `[R]`, how many tokens each row has.
        prompt_lengths: `[R]`, how many of those were given.
        step: how many times the loop has picked tokens.
        logprobs: `[R, S]`, those of the new tokens, if they were asked for.
    """

    tokens: jax.Array
    lengths: jax.Array
    prompt_lengths: jax.Array
    step: jax.Array
    logprobs: jax.Array | None = None

    @property
    def is_new(self) -> jax.Array:
        """`[R, S]`: which slots hold generated tokens."""
        slots = jnp.arange(self.tokens.shape[1])
        return (slots >= self.prompt_lengths[:, None]) & (slots < self.lengths[:, None])

    def last(self, count: int) -> jax.Array:
        """`[R, count]`: each row's newest tokens in their order, with -1 in front where it has fewer."""
        return slots_from(self.tokens, self.lengths - count, count)

    @property
    def rows(self) -> "History":
        """Without the axis of seats that a queue puts in front of every field."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), self) if self.step.ndim else self

    def appended(self, tokens: jax.Array, logprobs: jax.Array | None, active: jax.Array) -> "History":
        """With one more token in each `active` row."""
        is_next = (jnp.arange(self.tokens.shape[1]) == self.lengths[:, None]) & active[:, None]
        return dataclasses.replace(
            self,
            tokens=jnp.where(is_next, tokens[:, None], self.tokens),
            lengths=self.lengths + active,
            step=self.step + active.any(),
            logprobs=None
            if self.logprobs is None or logprobs is None
            else jnp.where(is_next, logprobs[:, None], self.logprobs),
        )

    def take(self, rows: Any) -> "History":
        return jax.tree.map(lambda leaf: leaf[rows] if leaf.ndim else leaf, self)

    def joined(self, other: "History") -> "History":
        """These rows, then the other's."""
        return jax.tree.map(lambda ours, theirs: jnp.concatenate([ours, theirs]) if ours.ndim else ours, self, other)

    def grown(self, capacity: int) -> "History":
        widths = [(0, 0)] * self.lengths.ndim + [(0, capacity - self.tokens.shape[-1])]
        return dataclasses.replace(
            self,
            tokens=jnp.pad(self.tokens, widths, constant_values=NO_TOKEN),
            logprobs=None if self.logprobs is None else jnp.pad(self.logprobs, widths),
        )

    def columns(self, values: Any, start: int, stop: int, fill: float) -> Any:
        """Those of `values` `[R, S]` that belong to steps `start` up to `stop`, with `fill` where a row had ended."""
        xp = namespace(self)
        slots = self.prompt_lengths[:, None] + np.arange(start, stop, dtype=np.int32)
        return xp.where(slots < self.lengths[:, None], xp.take_along_axis(values, slots, axis=1), fill)
