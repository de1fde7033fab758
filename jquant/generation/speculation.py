"""Speculative decoding: one pass of the model checks several guessed tokens.

The search picks from each position's logits just as it would without guesses, and goes on to the next position only if
it picked the guess. So guesses decide how many passes are needed, and never which tokens come out.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jquant import programs
from jquant.cache import Cache
from jquant.generation.contexts import Contexts
from jquant.generation.history import NO_TOKEN, History, slots_from
from jquant.generation.loop import Loop
from jquant.generation.search import Progress, Search
from jquant.generation.steps import Weights

# On CPU a pass with guesses costs about two without, which the guesses after a shorter match do not repay.
CONVINCING_MATCH = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Lookup:
    """Guesses the `count` tokens that followed the newest ones before.

    Attributes:
        size: how many of the newest tokens are compared.
        source: `[B, S]`, an encoder's text, which is searched too.
    """

    count: int = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})
    source: jax.Array | None

    def __call__(self, history: History) -> tuple[jax.Array, jax.Array]:
        """The guesses `[R, count]` that follow each row's longest match, and the match's length."""
        texts, newest = history.tokens, history.last(self.size)
        if self.source is not None:
            texts = jnp.concatenate([self.source.repeat(len(texts) // len(self.source), axis=0), texts], axis=1)
        before = jnp.pad(texts, ((0, 0), (self.size, 0)), constant_values=NO_TOKEN)
        matches, lengths = texts != NO_TOKEN, jnp.zeros_like(texts)
        for offset in reversed(range(self.size)):
            token = newest[:, offset, None]
            matches &= (before[:, offset : offset + texts.shape[1]] == token) & (token != NO_TOKEN)
            lengths += matches
        longest = lengths.max(1)
        starts = jnp.where(lengths == longest[:, None], jnp.arange(texts.shape[1]), texts.shape[1]).min(1)
        return slots_from(texts, starts, self.count), longest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Assistant:
    """Guesses the `count` tokens that the same search, with the same random numbers, picks from a smaller model."""

    count: int = dataclasses.field(metadata={"static": True})
    weights: Weights


type Drafter = Lookup | Assistant


@functools.partial(programs.jit, static_argnames="turns", donate_argnames="caches")
def speculate(
    weights: Weights,
    caches: tuple[Cache, ...],
    progress: Progress,
    search: Search,
    stop: jax.Array,
    drafter: Drafter,
    passes: ArrayLike,
    *,
    turns: int | None,
) -> tuple[tuple[Cache, ...], Progress]:
    """`steps.decode` in at most `passes` passes of the model. An assistant's cache follows the model's."""
    loop, cache = Loop.around(weights.model(), caches[0], progress, search, stop)
    if isinstance(drafter, Assistant):
        drafting, draft_cache = Loop.around(drafter.weights.model(), caches[1], progress, search, stop)

        def assisted(state: tuple[tuple[Cache, Cache], Progress]) -> tuple[tuple[Cache, Cache], Progress]:
            (cache, draft_cache), progress = state
            draft_cache, guesses = _draft(drafting, draft_cache, progress, drafter.count, turns)
            cache, progress = _verify(loop, cache, progress, guesses, turns)
            return (cache, draft_cache), progress

        (cache, draft_cache), progress = loop.repeat(
            assisted, ((cache, draft_cache), progress), turns, jnp.asarray(passes)
        )
        return (loop.whole(cache), drafting.whole(draft_cache)), loop.readable(progress)

    def looked_up(state: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        return _verify(loop, *state, drafter(state[1].history.rows)[0], turns)

    if turns is None:
        cache, progress = _look_up_when_convinced(loop, cache, progress, drafter, passes)
    else:
        cache, progress = loop.repeat(looked_up, (cache, progress), turns)
    return (loop.whole(cache),), loop.readable(progress)


def _look_up_when_convinced(
    loop: Loop, cache: Cache, progress: Progress, lookup: Lookup, passes: ArrayLike
) -> tuple[Cache, Progress]:
    """Alternates between a loop of plain steps and one with guesses; a conditional would copy the cache."""
    State = tuple[Cache, Progress, jax.Array, jax.Array, jax.Array]

    def with_guesses(cache: Cache, progress: Progress, left: jax.Array) -> State:
        guesses, matched = lookup(progress.history.rows)
        is_convinced = ((matched >= CONVINCING_MATCH) | ~loop.active(progress).ravel()).all()
        return cache, progress, left, guesses, is_convinced

    def goes_on(state: State) -> jax.Array:
        return loop.goes_on(state[1]) & (state[2] > 0)

    def plain(state: State) -> State:
        return with_guesses(*loop.step(state[:2]), state[2] - 1)

    def guessing(state: State) -> State:
        cache, progress, left, guesses, _ = state
        return with_guesses(*_verify(loop, cache, progress, guesses, None), left - 1)

    def both(state: State) -> State:
        state = lax.while_loop(lambda state: goes_on(state) & ~state[4], plain, state)
        return lax.while_loop(lambda state: goes_on(state) & state[4], guessing, state)

    return lax.while_loop(goes_on, both, with_guesses(cache, progress, jnp.asarray(passes)))[:2]


def _draft(loop: Loop, cache: Cache, progress: Progress, count: int, turns: int | None) -> tuple[Cache, jax.Array]:
    def step(state: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        cache, progress = state
        history, active = progress.history.rows, loop.active(progress)
        # After a round in which every guess was right, this cache lacks two tokens.
        ids, cache = history.last(2), cache.rewound(jnp.maximum(history.lengths - 2, 0))
        logits, cache = loop.run(cache, ids, active.reshape(-1, 1) & (ids != NO_TOKEN), logits_to_keep=1)
        return cache, loop.advance(progress, logits[:, 0], active)[0]

    # In a queue, one prompt's guesses must not end with another's.
    loop = dataclasses.replace(loop, began=None)
    cache, drafted = loop.repeat(step, (cache, progress), turns and count, count)
    return cache, slots_from(drafted.history.rows.tokens, progress.history.rows.lengths, count)


def _verify(
    loop: Loop, cache: Cache, progress: Progress, guesses: jax.Array, turns: int | None
) -> tuple[Cache, Progress]:
    history, active = progress.history.rows, loop.active(progress)
    ids = jnp.concatenate([history.last(1), guesses], axis=1)
    columns = jnp.arange(ids.shape[1])
    steps_left = jnp.where(active, (loop.stop - progress.history.step)[..., None], 0).reshape(-1, 1)
    # Where each token changes the rotation of the next, they cannot share a pass.
    steady = jnp.maximum(Contexts.of(loop.model.spec).steady - history.lengths, 0)[:, None]
    mask = (columns < steps_left) & (columns <= steady) & ((ids == NO_TOKEN).cumsum(1) == 0)
    logits, cache = loop.run(cache, ids, mask)
    expected = jnp.pad(jnp.where(mask, ids, NO_TOKEN)[:, 1:], ((0, 0), (0, 1)), constant_values=NO_TOKEN)
    State = tuple[jax.Array, Progress, jax.Array]

    def accept(state: State) -> State:
        column, progress, going = state
        progress, _ = loop.advance(progress, logits[:, column], going)
        is_right = (progress.history.rows.last(1)[:, 0] == expected[:, column]).reshape(going.shape)
        going &= loop.active(progress)
        # Rows that count their steps together can only go on together.
        return column + 1, progress, going & (is_right | ~going).all(-1, keepdims=True)

    state = (jnp.zeros((), jnp.int32), progress, active)
    if turns is None:
        _, progress, _ = lax.while_loop(lambda state: state[2].any(), accept, state)
    else:
        _, progress, _ = lax.fori_loop(0, len(columns), lambda _, state: accept(state), state)
    return cache.rewound(progress.history.rows.lengths - 1), progress
