"""The log-probabilities of given continuations.

Each distinct prompt is read once, into a cache from whose rows its continuations go on. Text passes through the
decoder in chunks and through the head only where a token is scored, so memory grows with the cache alone.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import programs
from jquant.cache import Cache
from jquant.errors import InputError, LogitsError
from jquant.generation import buckets
from jquant.generation.continuations import Group, Prompt, Tokens, checked_tokens, grouped
from jquant.generation.selection import first_largest, pick
from jquant.generation.stepping import language_decoder, logits_of, read_chunk
from jquant.models import Transformer
from jquant.models.validation import ArrayLike

_POSITIONS_PER_CALL = 128
# The most slots that the rows of a batch have together, unless it is a single row.
_SLOTS, _ACCELERATOR_SLOTS = 4096, 16384


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scored:
    """Attributes:
    logprobs: `[N]`, each token's log-probability after the prompt and the tokens before it.
    is_greedy: `[N]`, whether it is the likeliest token there.
    """

    logprobs: np.ndarray
    is_greedy: np.ndarray

    @property
    def total(self) -> float:
        return float(self.logprobs.sum(dtype=np.float64))


def score(
    model: Transformer,
    prompts: Iterable[Prompt],
    continuations: Iterable[ArrayLike],
    *,
    batch_size: int = 16,
    cache_dtype: str | None = None,
) -> list[Scored]:
    """Scores each continuation after its prompt, or all after the same if there is only one. Neither has padding.

    Args:
        prompts: each a list of ids, which go to the encoder if there is one; or for an encoder-decoder, a dict with
            `input_ids` or `input_features`, and perhaps the `decoder_input_ids` that take the start token's place.
        batch_size: the most rows that run together.
        cache_dtype: as in `generate`.
    """
    found = dict(scores_as_computed(model, prompts, continuations, batch_size=batch_size, cache_dtype=cache_dtype))
    return [found[index] for index in range(len(found))]


def scores_as_computed(
    model: Transformer,
    prompts: Iterable[Prompt],
    continuations: Iterable[ArrayLike],
    *,
    batch_size: int,
    cache_dtype: str | None = None,
) -> Iterator[tuple[int, Scored]]:
    """The results of `score` with their indices, the longest texts first."""
    language_decoder(model, "Scoring")
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise InputError(f"batch_size must be a whole number of 1 or more, not {batch_size!r}.")
    if not (isinstance(prompts, Iterable) and isinstance(continuations, Iterable)):
        raise InputError("prompts and continuations must each be a list of lists of token ids.")
    targets = [checked_tokens(model, ids, f"Continuation {index}") for index, ids in enumerate(continuations)]
    groups = sorted(grouped(model, prompts, targets), key=lambda group: -group.slots)
    for index, target in enumerate(targets):
        if not target:
            yield index, Scored(logprobs=np.zeros(0, np.float32), is_greedy=np.zeros(0, bool))
    model, budget = model.anonymous(), _ACCELERATOR_SLOTS if buckets.is_accelerator(model.backend) else _SLOTS
    while groups:
        rows = 1 << (max(1, min(int(batch_size), budget // _capacity(groups[0].slots))).bit_length() - 1)
        batch, groups = groups[:rows], groups[rows:]
        cache = _with_prompts(model, _filled(batch), cache_dtype)
        runs = [(row, run, indices) for row, group in enumerate(batch) for run, indices in group.readers.items()]
        runs.sort(key=lambda each: -len(each[1]))
        for start in range(0, len(runs), rows):
            yield from _scores(model, cache, runs[start : start + rows], targets)


def _capacity(length: int) -> int:
    return max(256, _power_of_two(length))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _filled(rows: list[Any]) -> list[Any]:
    """With the last one repeated until they number a power of two, since each number compiles a program."""
    return rows + rows[-1:] * (_power_of_two(len(rows)) - len(rows))


def _padded(rows: Sequence[Any], width: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and how many each row has."""
    ids = np.zeros((len(rows), width), np.int32)
    for target, row in zip(ids, rows, strict=True):
        target[: len(row)] = row
    return ids, np.array([len(row) for row in rows], np.int32)


def _with_prompts(model: Transformer, groups: list[Group], dtype: str | None) -> Cache:
    sources, encoded = [group.source for group in groups if group.source is not None], None
    if sources and sources[0].ndim == 1:
        ids, counts = _padded(sources, buckets.source_length(max(map(len, sources))))
        encoded = model.encode(ids, np.arange(ids.shape[1]) < counts[:, None])
    elif sources:
        encoded = model.encode(input_features=np.stack(sources))
    lengths = np.array([group.length for group in groups], np.int32)
    cache = model.init_cache(len(groups), _capacity(int(lengths.max())), encoder_outputs=encoded, dtype=dtype)
    if sources and sources[0].ndim == 1:
        cache = _with_memory_capacity(cache, capacity=_capacity(ids.shape[1]))
    for _, _, filled in _chunks(model, cache, [group.shared for group in groups], lengths):
        cache = filled
    return cache


def _chunks(
    model: Transformer, cache: Cache, rows: Sequence[Tokens], lengths: np.ndarray
) -> Iterator[tuple[int, jax.Array, Cache]]:
    """Reads the rows, and uses up the cache. Yields each chunk's first column, its states, and the cache after it."""
    longest = max(map(len, rows))
    size = buckets.prefill_chunk(longest, len(rows), model.backend)
    ids, counts = _padded(rows, longest + size)
    for start in range(0, longest, size):
        states, cache = _read(model, cache, ids[:, start : start + size], np.clip(counts - start, 0, size), lengths)
        # Queued calls would run on after an interrupt.
        yield start, states.block_until_ready(), cache


def _scores(
    model: Transformer, cache: Cache, runs: list[tuple[int, Tokens, list[int]]], targets: Sequence[Tokens]
) -> Iterator[tuple[int, Scored]]:
    """`runs` holds a row of the cache, the tokens to read after it, and the continuations that those score."""
    rows, tokens, _ = zip(*_filled(runs), strict=True)
    lengths = np.asarray(cache.lengths).take(rows) + np.array([len(run) for run in tokens], np.int32)
    cache = _rows(cache, np.array(rows, np.int32))
    members = [(row, index) for row, (_, _, indices) in enumerate(runs) for index in indices]
    queries = np.array([(row, *each) for row, index in members for each in enumerate(targets[index])], np.int32)
    logprobs, is_greedy = np.zeros(len(queries), np.float32), np.zeros(len(queries), bool)
    for start, states, _ in _chunks(model, cache, tokens, lengths):
        present = np.flatnonzero((start <= queries[:, 1]) & (queries[:, 1] < start + states.shape[1]))
        for some in np.split(present, range(_POSITIONS_PER_CALL, len(present), _POSITIONS_PER_CALL)):
            row, column, token = queries[np.resize(some, _POSITIONS_PER_CALL)].T
            answers = jax.device_get(_answer(model, _gather(states, row, column - start), token))
            logprobs[some], is_greedy[some] = (answer[: len(some)] for answer in answers)
    done = 0
    for _, index in members:
        span = slice(done, done := done + len(targets[index]))
        if np.isnan(logprobs[span]).any():
            raise LogitsError(
                f"The logits of continuation {index} are not finite. "
                'If the model overflows in float16, load it with dtype="bfloat16" or "float32".'
            )
        yield index, Scored(logprobs=logprobs[span], is_greedy=is_greedy[span])


@functools.partial(programs.jit, donate_argnames="cache")
def _read(model: Transformer, cache: Cache, ids: Any, counts: Any, lengths: Any) -> tuple[jax.Array, Cache]:
    return read_chunk(model, cache, ids, counts, lengths)


@functools.partial(programs.jit, static_argnames="capacity")
def _with_memory_capacity(cache: Cache, capacity: int) -> Cache:
    return cache.with_memory_capacity(capacity)


@programs.jit
def _rows(cache: Cache, rows: Any) -> Cache:
    return cache.rows(rows)


@programs.jit
def _gather(states: jax.Array, rows: ArrayLike, columns: ArrayLike) -> jax.Array:
    """A program of its own, so that the head compiles once for all shapes of batch."""
    return states[rows, columns]


@programs.jit
def _answer(model: Transformer, states: jax.Array, tokens: ArrayLike) -> tuple[jax.Array, jax.Array]:
    logits = logits_of(model, states)
    total = jax.nn.logsumexp(logits, 1)
    logprobs = jnp.where(jnp.isfinite(total), pick(logits, tokens[:, None])[:, 0] - total, jnp.nan)
    return logprobs, first_largest(logits) == tokens
