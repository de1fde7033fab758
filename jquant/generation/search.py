"""What every way of picking tokens has in common, and the way in which each row picks for itself."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.generation.history import NO_TOKEN, History
from jquant.generation.processors import LogitsProcessor, apply_processors
from jquant.generation.sampling import Sampler
from jquant.generation.selection import first_largest
from jquant.generation.stops import StopStrings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Progress:
    """The state of the decode loop. The cache holds all of `history` but each row's newest token.

    Attributes:
        finished: `[R]`, which rows take no more tokens.
    """

    history: History
    finished: jax.Array

    def grown(self, capacity: int) -> "Progress":
        return jax.tree.map(
            lambda node: node.grown(capacity) if isinstance(node, History) else node,
            self,
            is_leaf=lambda node: isinstance(node, History),
        )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Search(abc.ABC):
    """Attributes:
    copies: how many rows each prompt has.
    end_tokens: `[E]`.
    sampler: None for the likeliest tokens.
    """

    copies: int = dataclasses.field(metadata={"static": True})
    processors: tuple[LogitsProcessor, ...]
    end_tokens: jax.Array
    stop_strings: StopStrings | None
    sampler: Sampler | None

    @abc.abstractmethod
    def start(self, history: History) -> Progress:
        """Runs on the host too, so it calls no JAX function."""

    @abc.abstractmethod
    def advance(self, progress: Any, logits: jax.Array, active: jax.Array) -> tuple[Progress, jax.Array | None]:
        """Gives each `active` row a token. Also returns which row each row now continues, unless it is its own."""

    @abc.abstractmethod
    def results(self, progress: Any) -> tuple[History, jax.Array | None]:
        """The rows to return, and their scores if they have any. A row that failed has `NO_TOKEN` among its tokens."""

    def ends(self, history: History, rows: Any, tokens: jax.Array) -> jax.Array:
        """Whether each of `tokens` would end the sequence in its row of `history`."""
        ends = (tokens[..., None] == self.end_tokens).any(-1)
        stops = self.stop_strings
        return ends if stops is None else ends | stops.are_completed(stops.states(history)[rows], tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RowSearch(Search):
    """Sampling, or greedy decoding if there is no `sampler`."""

    def start(self, history: History) -> Progress:
        finished: Any = np.zeros(len(history.tokens), bool)
        return Progress(history=history, finished=finished)

    def advance(self, progress: Progress, logits: jax.Array, active: jax.Array) -> tuple[Progress, None]:
        history = progress.history
        logits = apply_processors(self.processors, history, logits)
        tokens = first_largest(logits) if self.sampler is None else self.sampler(logits, history.step)
        picked = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
        # The largest is a NaN if there is one, but a sampler may pass over it.
        failed = ~jnp.isfinite(picked) | (self.sampler is not None and ~(logits < jnp.inf).all(-1))
        logprobs = None if history.logprobs is None else picked - jax.nn.logsumexp(logits, axis=-1)
        ended = failed | self.ends(history, slice(None), tokens)
        history = history.appended(jnp.where(failed, NO_TOKEN, tokens).astype(jnp.int32), logprobs, active)
        return Progress(history=history, finished=progress.finished | (active & ended)), None

    def results(self, progress: Progress) -> tuple[History, None]:
        return progress.history, None
