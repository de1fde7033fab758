"""Beam search, with transformers' scores and stopping rules. `K` is the number of beams."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant.generation.history import NO_TOKEN, History, namespace
from jquant.generation.processors import apply_processors
from jquant.generation.search import Progress, Search
from jquant.generation.selection import largest, pick


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BeamProgress(Progress):
    """`history` has the running beams, in no order. A score of minus infinity marks a place that is empty.

    Attributes:
        scores: `[B, K]`, each running beam's log-probability.
        best: the `K` best sequences of each prompt that have ended, best first.
        best_scores: `[B, K]`, theirs, with the length penalty; NaN if the logits were.
    """

    scores: jax.Array
    best: History
    best_scores: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BeamSearch(Search):
    returned: int = dataclasses.field(metadata={"static": True})
    early_stopping: bool | Literal["never"] = dataclasses.field(metadata={"static": True})
    length_penalty: jax.Array
    max_new_tokens: jax.Array

    def start(self, history: History) -> BeamProgress:
        empty: Any = np.full((len(history.tokens) // self.copies, self.copies), -np.inf, np.float32)
        # The beams begin alike, so only one of them counts.
        scores: Any = np.where(np.arange(self.copies) == 0, 0, empty)
        finished: Any = np.zeros(empty.size, bool)
        return BeamProgress(history=history, finished=finished, scores=scores, best=history, best_scores=empty)

    def advance(self, progress: BeamProgress, logits: jax.Array, active: jax.Array) -> tuple[BeamProgress, jax.Array]:
        history, (batch, beams), vocabulary = progress.history, progress.scores.shape, logits.shape[1]
        is_open, length = active[::beams, None], history.step + 1
        rows = np.arange(batch * beams).reshape(batch, beams)
        logprobs = apply_processors(self.processors, history, jax.nn.log_softmax(logits))
        scores = progress.scores.reshape(-1, 1)
        totals = jnp.where(scores > -jnp.inf, scores + logprobs, -jnp.inf).reshape(batch, -1)
        # A NaN then comes first, so that no further pass has to look for one.
        totals = jnp.where(jnp.isnan(totals), jnp.inf, totals)

        # So many candidates that `K` are left however many of them end.
        count = min(1 + len(self.end_tokens), vocabulary) * beams
        sampler = self.sampler
        totals, picks = largest(totals, count) if sampler is None else sampler.several(totals, count, history.step)
        failed = is_open & (totals[:, :1] == jnp.inf)
        parents, tokens = jnp.divmod(picks, vocabulary)
        ended = self.ends(history, rows[:, :1] + parents, tokens) | (length >= self.max_new_tokens)

        def extended(sources: Any, tokens: jax.Array) -> History:
            sources, tokens = sources.ravel(), tokens.ravel()
            return history.take(sources).appended(tokens, logprobs[sources, tokens], active)

        # Only the first `K` candidates may end.
        endings = jnp.where(is_open & ended[:, :beams], self._penalized(totals[:, :beams], length), -jnp.inf)
        best_scores, kept = largest(jnp.concatenate([progress.best_scores, endings], axis=1), beams)
        pool = progress.best.joined(extended(rows[:, :1] + parents[:, :beams], tokens[:, :beams]))
        best = pool.take(pick(jnp.concatenate([rows, rows + rows.size], axis=1), kept).ravel())

        scores, chosen = largest(jnp.where(ended, -jnp.inf, totals), beams)
        seats = jax.vmap(_seats)(pick(parents, chosen))
        scores, chosen = pick(scores, seats), pick(chosen, seats)
        sources = jnp.where(is_open, rows[:, :1] + pick(parents, chosen), rows)
        settled = failed | (is_open & self._is_settled(scores, best_scores, length))
        advanced = BeamProgress(
            history=extended(sources, pick(tokens, chosen)),
            finished=progress.finished | settled.repeat(beams),
            scores=jnp.where(is_open, scores, progress.scores),
            best=best,
            best_scores=jnp.where(is_open, jnp.where(failed, jnp.nan, best_scores), progress.best_scores),
        )
        return advanced, sources.ravel()

    def results(self, progress: BeamProgress) -> tuple[History, jax.Array]:
        xp, scores = namespace(progress), progress.best_scores
        best = progress.best.take(np.arange(scores.size).reshape(scores.shape)[:, : self.returned].ravel())
        failed = ~xp.isfinite(scores[:, 0]).repeat(self.returned)
        best = dataclasses.replace(
            best,
            tokens=xp.where(failed[:, None], NO_TOKEN, best.tokens),
            lengths=xp.where(failed, best.prompt_lengths + 1, best.lengths),
        )
        return best, scores[:, : self.returned].ravel()

    def _penalized(self, scores: jax.Array, length: jax.Array) -> jax.Array:
        return scores / length.astype(jnp.float32) ** self.length_penalty

    def _is_settled(self, scores: jax.Array, best_scores: jax.Array, length: jax.Array) -> jax.Array:
        """`[B, 1]`: whether the running beams are taken to have no chance against those that have ended."""
        if self.early_stopping == "never":
            length = jnp.where(self.length_penalty > 0, self.max_new_tokens, length)
        worst = best_scores[:, -1:]
        hopeless = self._penalized(scores.max(1, keepdims=True), length) <= worst
        return hopeless | (worst > -jnp.inf) if self.early_stopping is True else hopeless


def _seats(parents: jax.Array) -> jax.Array:
    """Which of the beams with these `parents` `[K]` goes to each row.

    A parent's first child stays in its row, and the others take the rows of beams that have no child. So the cache
    moves only where a beam forks, and no row is both read and overwritten.
    """
    is_child = parents == jnp.arange(len(parents))[:, None]
    has_child, first_child = is_child.any(1), is_child.argmax(1)
    is_later_child = first_child[parents] != jnp.arange(len(parents))
    is_next = is_later_child & (is_later_child.cumsum() == (~has_child).cumsum()[:, None])
    return jnp.where(has_child, first_child, is_next.argmax(1))
