"""Logits processors: pytrees that change the logits inside the compiled loop. Their arrays are not compiled in."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.errors import InputError
from jquant.generation.history import NO_TOKEN, History
from jquant.generation.options import Options
from jquant.generation.sampling import Sampler

# Takes and returns float32 `[R, V]`.
type LogitsProcessor = Callable[[History, jax.Array], jax.Array]

_LAST_STEP = np.iinfo(np.int32).max


def build_processors(
    options: Options, custom: Sequence[LogitsProcessor], sampler: Sampler | None, *, width: int, fewest: int, most: int
) -> tuple[LogitsProcessor, ...]:
    """Only those that are switched on, in transformers' order, for a prompt of `width` columns."""
    if not isinstance(custom, Sequence) or not all(map(callable, custom)):
        raise InputError("logits_processor must be a list of callables `(history, logits) -> logits`.")
    # A plain function is no pytree, so it becomes a constant of the program.
    pytrees = [jax.tree_util.Partial(each) if jax.tree_util.all_leaves([each]) else each for each in custom]
    if sampler is not None and options.num_beams > 1:
        pytrees.append(_WarpBeams(sampler=sampler, fewest=1 + max(len(options.eos_token_id), 1)))
    last = [jax.tree_util.Partial(_renormalize)] if options.renormalize_logits else []
    return (*_built_in(options, width, fewest, most), *pytrees, *last)


def apply_processors(processors: Sequence[LogitsProcessor], history: History, logits: jax.Array) -> jax.Array:
    for processor in processors:
        result = processor(history, logits)
        if (shape := getattr(result, "shape", None)) != logits.shape:
            raise InputError(f"A logits processor must return logits of shape {logits.shape}, not {shape}.")
        logits = result.astype(jnp.float32)
    return logits


def _built_in(options: Options, width: int, fewest: int, most: int) -> Iterator[LogitsProcessor]:
    def bound(function: Callable[..., jax.Array], *numbers: Any) -> LogitsProcessor:
        return jax.tree_util.Partial(function, *(np.asarray(each, np.int32) for each in numbers))

    if options.repetition_penalty != 1:
        yield jax.tree_util.Partial(_penalize_repeats, np.float32(options.repetition_penalty))
    if options.no_repeat_ngram_size:
        yield _NoRepeatedNgrams(size=options.no_repeat_ngram_size)
    if words := [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in options.eos_token_id]:
        longest = max(map(len, words))
        yield bound(_ban_words, [(NO_TOKEN,) * (longest - len(word)) + word for word in words])
    # Also where it spares this prompt, so that prompts of other lengths share the program.
    if (fewest or options.min_length) and options.eos_token_id:
        yield bound(_suppress, options.eos_token_id, 0, fewest)
    forces_first = options.forced_bos_token_id is not None and width == 1
    if forces_first:
        yield bound(_force, [options.forced_bos_token_id], 0)
    if options.forced_eos_token_id:
        yield bound(_force, options.forced_eos_token_id, most - 1)
    if options.suppress_tokens:
        yield bound(_suppress, options.suppress_tokens, 0, _LAST_STEP)
    if options.begin_suppress_tokens:
        yield bound(_suppress, options.begin_suppress_tokens, forces_first, forces_first + 1)


def _assign(logits: jax.Array, tokens: jax.Array, values: jax.Array | float) -> jax.Array:
    """Sets the logits of `tokens` `[R or 1, n]`, skipping those outside the vocabulary."""
    rows = np.arange(len(logits))[:, None]
    return logits.at[rows, tokens].set(values, mode="drop", wrap_negative_indices=False)


def _penalize_repeats(penalty: jax.Array, history: History, logits: jax.Array) -> jax.Array:
    seen = jnp.take_along_axis(logits, history.tokens, axis=1)
    return _assign(logits, history.tokens, jnp.where(seen < 0, seen * penalty, seen / penalty))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class _NoRepeatedNgrams:
    size: int

    def __call__(self, history: History, logits: jax.Array) -> jax.Array:
        count = history.tokens.shape[1] - self.size + 1
        if count < 1:
            return logits
        ngrams = jnp.stack([history.tokens[:, offset : offset + count] for offset in range(self.size)], axis=-1)
        repeats = (ngrams[..., :-1] == history.last(self.size - 1)[:, None]).all(-1)
        return _assign(logits, jnp.where(repeats, ngrams[..., -1], NO_TOKEN), -jnp.inf)


def _ban_words(words: jax.Array, history: History, logits: jax.Array) -> jax.Array:
    """`words` `[W, L]` are filled up in front with `NO_TOKEN`."""
    stems = words[:, :-1]
    begun = ((stems == history.last(stems.shape[1])[:, None]) | (stems == NO_TOKEN)).all(-1)
    return _assign(logits, jnp.where(begun, words[:, -1], NO_TOKEN), -jnp.inf)


def _suppress(tokens: jax.Array, start: jax.Array, stop: jax.Array, history: History, logits: jax.Array) -> jax.Array:
    applies = (start <= history.step) & (history.step < stop)
    return _assign(logits, jnp.where(applies, tokens, NO_TOKEN)[None], -jnp.inf)


def _force(tokens: jax.Array, step: jax.Array, history: History, logits: jax.Array) -> jax.Array:
    forced = jnp.where((jnp.arange(logits.shape[1]) == tokens[:, None]).any(0), 0, -jnp.inf)
    return jnp.where((history.step == step) & ~jnp.isnan(logits), forced, logits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _WarpBeams:
    sampler: Sampler
    fewest: int = dataclasses.field(metadata={"static": True})

    def __call__(self, history: History, logits: jax.Array) -> jax.Array:
        return self.sampler.warp(logits, self.fewest)


def _renormalize(history: History, logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isneginf(logits), logits, jax.nn.log_softmax(logits))
