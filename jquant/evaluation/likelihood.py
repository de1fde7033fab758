"""Log-probabilities of continuations, in batches of few shapes and with logits only where they are read."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.evaluation.batches import decoder_prefix, padded
from jquant.generation.buckets import source_length
from jquant.models import Transformer
from jquant.pipelines.batching import batches, filled

_POSITIONS_PER_CALL = 128


def score_continuations(
    model: Transformer, pairs: Sequence[tuple[list[int], list[int]]], batch_size: int
) -> Iterator[tuple[int, float, bool]]:
    """Yields each pair's index, its continuation's log-probability, and whether greedy decoding would write that."""
    # The choices of a question often differ only in their last token, which the model never reads.
    readers: dict[tuple[tuple[int, ...], tuple[int, ...]], list[int]] = collections.defaultdict(list)
    start = None if model.encoder is None else decoder_prefix(model)
    for index, (context, continuation) in enumerate(pairs):
        if not continuation:
            yield index, 0.0, True
        elif start is None:
            readers[(), (*context, *continuation[:-1])].append(index)
        else:
            readers[tuple(context), (*start, *continuation[:-1])].append(index)
    rows = list(readers)
    for batch in batches([max(map(len, row)) for row in rows], batch_size, model.backend):
        sources, decoded = zip(*(rows[index] for index in filled(batch.indices)), strict=True)
        states = _final_states(model, sources, decoded, batch.width)
        members = [(row, index) for row, key in enumerate(batch.indices) for index in readers[rows[key]]]
        queries = [
            (row, position, token)
            for row, index in members
            for position, token in enumerate(pairs[index][1], len(decoded[row]) - len(pairs[index][1]))
        ]
        logprobs, greedy = _answer(model, states, np.array(queries, np.int32))
        done = 0
        for _, index in members:
            span = slice(done, done := done + len(pairs[index][1]))
            yield index, float(logprobs[span].sum(dtype=np.float64)), bool(greedy[span].all())


def _final_states(model: Transformer, sources: Any, decoded: Any, width: int) -> jax.Array:
    if model.encoder is None:
        return model(*padded(decoded, width), logits_to_keep=1).last_hidden_state
    ids, mask = padded(decoded, source_length(max(map(len, decoded))))
    return model(
        *padded(sources, width), decoder_input_ids=ids, decoder_attention_mask=mask, logits_to_keep=1
    ).last_hidden_state


def _answer(model: Transformer, states: jax.Array, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`queries` is `[N, 3]`: a row, a position and the token that follows it."""
    chunks = np.pad(queries, ((0, -len(queries) % _POSITIONS_PER_CALL), (0, 0))).reshape(-1, _POSITIONS_PER_CALL, 3)
    answers = [_score(model.head, model.embedding, _gather(states, chunk), chunk[:, 2]) for chunk in chunks]
    logprobs, greedy = map(np.concatenate, zip(*jax.device_get(answers), strict=True))
    return logprobs, greedy


@jax.jit
def _gather(states: jax.Array, queries: jax.Array) -> jax.Array:
    """A program of its own, so that the head compiles once for all shapes of batch."""
    return states[queries[:, 0], queries[:, 1]]


@jax.jit
def _score(head: Any, embedding: Any, states: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits = head(states, embedding)
    return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, None], 1)[:, 0], logits.argmax(1) == tokens
