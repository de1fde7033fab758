"""Runs a request's compiled programs: from the host in short calls, or all within a caller's trace."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from jquant import specs
from jquant.cache import Cache
from jquant.generation import buckets, steps
from jquant.generation.history import namespace
from jquant.generation.request import Request
from jquant.generation.search import Progress
from jquant.models.io import StackInputs

_ACCELERATOR_TURNS = 8
# A call cannot be interrupted, so each is given as many steps as take about this long.
_SECONDS_PER_CALL = 0.25


def run_on_host(request: Request, most_steps_per_call: int) -> Iterator[Progress]:
    """Yields the progress, as NumPy arrays, after each call."""
    most, copies, longest = request.max_new_tokens, request.search.copies, request.prompts.shape[1]
    rows, turns = len(request.prompts) * copies, _ACCELERATOR_TURNS if buckets.is_accelerator(request.backend) else None
    capacity = buckets.first_capacity(longest, most, rows)
    cache = _prefill(request, _empty_cache(request, capacity), request.prompts, request.lengths)
    cache = cache if copies == 1 else steps.repeat(cache, copies)
    # Arrays from the host and results of a program would each get a program of their own.
    progress = jax.device_put(request.start(capacity), cache.lengths.sharding if cache.lengths.committed else None)
    step, count = 0, 1
    while True:
        refill = int(_next_refill(request, step))
        stop = min(step + (turns or count), refill)
        if longest + stop > capacity:
            capacity = buckets.cache_capacity(longest + stop, rows)
            cache, progress = steps.grow(cache, progress, capacity)
        began = time.perf_counter()
        cache, progress = steps.decode(request.weights, cache, progress, request.search, np.int32(stop), turns=turns)
        seen = jax.device_get(progress)
        pace = (stop - step) / (time.perf_counter() - began)
        step, count = stop, max(1, min(int(pace * _SECONDS_PER_CALL), most_steps_per_call))
        yield seen
        if step == most or seen.finished.all():
            return
        if step == refill:
            cache = _prefill(request, cache, seen.history.tokens, seen.history.lengths)


def run_traced(request: Request) -> Progress:
    weights, most, longest = request.weights, request.max_new_tokens, request.prompts.shape[1]
    cache = steps.prefill(weights, _empty_cache(request, longest + most), request.prompts, 0, request.lengths)
    State = tuple[Cache, Progress]

    def decode(cache: Cache, progress: Progress) -> State:
        stop = _next_refill(request, progress.history.step)
        return steps.decode(weights, cache, progress, request.search, stop, turns=None)

    def is_running(state: State) -> jax.Array:
        return (state[1].history.step < most) & ~state[1].finished.all()

    def refill_and_decode(state: State) -> State:
        cache, progress = state
        return decode(steps.prefill(weights, cache, progress.history.tokens, 0, progress.history.lengths), progress)

    state = decode(cache.repeated(request.search.copies), request.start(longest + most))
    if any(context < longest + most for context in _short_contexts(request.spec)):
        state = lax.while_loop(is_running, refill_and_decode, state)
    return state[1]


def _empty_cache(request: Request, capacity: int) -> Cache:
    """Runs the encoder, if there is one. Text is padded to a few lengths, and its keys to fewer still."""
    source, batch, encoder = request.source, len(request.prompts), request.spec.encoder
    is_bucketed = encoder is not None and isinstance(encoder.frontend, specs.Tokens) and not request.is_traced
    if isinstance(source, StackInputs):
        source = steps.encode(request.weights, _bucketed(source) if is_bucketed else source)
    length = source.attention_mask.shape[1] if source is not None and is_bucketed else None
    return steps.empty_cache(
        request.weights,
        source,
        batch=batch,
        capacity=capacity,
        memory_capacity=length and buckets.cache_capacity(length, batch),
        dtype=request.options.cache_dtype,
    )


def _bucketed(source: Any) -> StackInputs:
    width = source.ids.shape[1]
    mask = np.ones(source.ids.shape, bool) if source.mask is None else source.mask
    ids, mask = jax.tree.map(
        lambda rows: np.pad(rows, ((0, 0), (0, buckets.source_length(width) - width))), (source.ids, mask)
    )
    return StackInputs(ids=ids, mask=mask)


def _prefill(request: Request, cache: Cache, tokens: Any, lengths: Any) -> Cache:
    longest = int(lengths.max()) - 1
    size = buckets.prefill_chunk(longest, len(tokens), request.backend)
    tokens = np.pad(tokens, ((0, 0), (0, size)))
    for start in range(0, longest, size):
        cache = steps.prefill(request.weights, cache, tokens[:, start : start + size], np.int32(start), lengths)
        # Queued calls would run on after an interrupt.
        cache.lengths.block_until_ready()
    return cache


def _short_contexts(spec: specs.ModelSpec) -> set[int]:
    """The lengths past which a sequence rotates all of its tokens by other frequencies."""
    assert spec.decoder is not None
    contexts = set()
    for block in spec.decoder.blocks:
        for branch in block.branches:
            match branch.body:
                case specs.SelfAttention(position=specs.Rotary(long_context=specs.LongFrequencies(context=context))):
                    contexts.add(context)
    return contexts


def _next_refill(request: Request, step: Any) -> Any:
    """The next step at which a row outgrows a short context, so that all its keys are stale; or else the last step."""
    xp = namespace(request.lengths, step)
    crossings = xp.asarray(sorted(_short_contexts(request.spec)), np.int32)[:, None] + 1 - request.lengths
    return xp.min(crossings, where=crossings > step, initial=request.max_new_tokens)
