"""The grammar of timestamp tokens: `start text end`, repeated. It is enforced while decoding, and parsed afterwards."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jquant.generation import History


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenRules:
    """A logits processor. Its fields are arrays once compiled, so one program serves every setting.

    Attributes:
        timed: whether there are to be timestamps at all.
        latest_start: how many frames into the window the first segment may start.
    """

    end: int
    first_timestamp: int
    timed: bool
    latest_start: int

    def __call__(self, history: History, logits: jax.Array) -> jax.Array:
        tokens = jnp.arange(logits.shape[-1])
        is_time, is_text = tokens >= self.first_timestamp, tokens < self.end
        before_last, last = jnp.split(history.last(2) >= self.first_timestamp, 2, axis=1)
        last &= history.step > 0
        opened, closed = last & (before_last | (history.step == 1)), last & ~before_last & (history.step > 1)
        # A segment ends after it starts, and the next may start at once.
        earliest = jnp.where(history.is_new, history.tokens, -1).max(1, keepdims=True) + ~closed
        allowed = jnp.where(is_time, ~opened & (tokens >= earliest), (tokens == self.end) | (is_text & ~closed))
        allowed = jnp.where(history.step == 0, is_time & (tokens <= self.first_timestamp + self.latest_start), allowed)
        logits = jnp.where(jnp.where(self.timed, allowed, tokens <= self.end), logits, -jnp.inf)
        # The chance of a timestamp is spread over many tokens, so they compete with the others as one.
        timestamps = jax.nn.logsumexp(jnp.where(is_time, logits, -jnp.inf), axis=1, keepdims=True)
        others = jnp.where(is_time, -jnp.inf, logits).max(1, keepdims=True)
        return jnp.where((timestamps > others) & ~is_time, -jnp.inf, logits)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phrase:
    """Text tokens, and their frames within the window."""

    tokens: list[int]
    start: int
    end: int


def parse(tokens: Sequence[int], first_timestamp: int, frames: int) -> tuple[list[Phrase], int]:
    """The phrases of a window that holds `frames` of audio, and how many of those frames they account for.

    A phrase that was opened and never closed runs over the window's edge. It is left for the next window, which starts
    where the last whole phrase ended.
    """
    phrases: list[Phrase] = []
    text: list[int] = []
    start = 0
    for token in tokens:
        if token < first_timestamp:
            text.append(token)
            continue
        frame = min(token - first_timestamp, frames)
        if text:
            phrases.append(Phrase(tokens=text, start=start, end=frame))
        text, start = [], frame
    is_closed = len(tokens) > 1 and tokens[-2] < first_timestamp <= tokens[-1]
    if phrases and not is_closed and 0 < phrases[-1].end < frames:
        return phrases, phrases[-1].end
    # No later window will hear this audio, so an open phrase is kept.
    return phrases + ([Phrase(tokens=text, start=start, end=frames)] if text else []), frames
