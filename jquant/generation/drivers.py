"""Runs a request's compiled programs: from the host in short calls, or all within a caller's trace."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

from jquant.cache import Cache
from jquant.generation import buckets, speculation, steps
from jquant.generation.decoder import Decoder, placed
from jquant.generation.request import Request
from jquant.generation.reuse import prefilled
from jquant.generation.search import Progress, Search
from jquant.generation.speculation import Drafter
from jquant.generation.steps import Weights

_MOST_PASSES, _MOST_STREAMED_PASSES = 64, 16
_FIXED_PASSES = 8
# A call cannot be interrupted, so each is given as many passes as take about this long.
_SECONDS_PER_CALL = 0.25
# Text still flows at this rate, and the two milliseconds between calls cost little.
_SECONDS_PER_STREAMED_CALL = 0.1


@dataclasses.dataclass(kw_only=True)
class Batch:
    """Rows that are being decoded.

    Attributes:
        caches: the model's, and then any assistant's.
        rows: how many rows the cache's capacity is chosen for.
        passes: those of the model in the next call.
        may_run_ahead: whether the next call may be launched early, so nothing changes the batch short of step `last`.
    """

    decoder: Decoder
    caches: tuple[Cache, ...]
    progress: Progress
    search: Search
    drafter: Drafter | None
    rows: int
    is_streamed: bool = False
    may_run_ahead: bool = False
    passes: int = 1
    _is_ahead: bool = False

    def advance(self, step: Any, last: Any, longest: Any) -> Progress:
        """Makes one short call from `step` towards step `last`, and returns the progress as NumPy arrays.

        `longest` is the length of the longest prompt. In a queue, all three have a value for each prompt.
        """
        turns = _FIXED_PASSES if buckets.is_accelerator(self.decoder.backend) else None
        # Each process has a clock of its own.
        passes = _FIXED_PASSES if turns or self.decoder.spans_processes else self.passes
        guesses = 0 if self.drafter is None else self.drafter.count
        span = passes * (1 + guesses)

        def slots_for(step: Any) -> int:
            return int(np.max(longest + np.minimum(step + passes + guesses, last)))

        def launch(step: Any) -> None:
            stop = np.int32(np.minimum(np.minimum(step + span, last), self.caches[0].capacity - longest))
            self.caches, self.progress = _decode(
                self.decoder.weights, self.caches, self.progress, self.search, stop, self.drafter, passes, turns
            )

        self.reserve(slots_for(step))
        began = time.perf_counter()
        if not self._is_ahead:
            launch(step)
        reached = self.progress
        # An accelerator would idle while the host reads one call's progress and launches the next. The cache grows
        # only for a call that is known to be needed.
        has_room = slots_for(step + span) <= self.caches[0].capacity
        self._is_ahead = self.may_run_ahead and step + span < last and has_room
        if self._is_ahead:
            launch(step + span)
        seen = jax.device_get(reached)
        pace = min(passes, np.max(seen.history.step - step)) / (time.perf_counter() - began)
        seconds = _SECONDS_PER_STREAMED_CALL if self.is_streamed else _SECONDS_PER_CALL
        self.passes = max(1, min(int(pace * seconds), _MOST_STREAMED_PASSES if self.is_streamed else _MOST_PASSES))
        return seen

    def reserve(self, length: int) -> None:
        if length > self.caches[0].capacity:
            capacity = buckets.cache_capacity(length, self.rows)
            self.caches, self.progress = steps.grow(self.caches, self.progress, capacity)


def run_on_host(request: Request, *, is_streamed: bool = False) -> Iterator[Progress]:
    """Yields the progress, as NumPy arrays, after each call."""
    most, copies, longest = request.max_new_tokens, request.search.copies, request.prompts.shape[1]
    decoder, rows, kept = request.decoders[0], len(request.prompts) * copies, request.prompt_cache
    capacity = buckets.first_capacity(longest, most, rows)
    caches = request.for_each_decoder(
        lambda each: prefilled(each, request.prompts, request.lengths, copies, capacity, kept)
    )
    seen = request.start(capacity)
    progress, search, drafter = placed((seen, request.search, request.drafter), caches[0])
    batch = Batch(
        decoder=decoder,
        caches=caches,
        progress=progress,
        search=search,
        drafter=drafter,
        rows=rows,
        is_streamed=is_streamed,
        may_run_ahead=buckets.is_accelerator(decoder.backend),
    )
    # The first buffers would otherwise outlive their growth.
    del caches
    step, extent = 0, longest
    try:
        while True:
            refill = int(decoder.contexts.next_refill(request.lengths, step, most))
            seen = batch.advance(step, refill, longest)
            step = int(seen.history.step)
            yield seen
            if step == most or seen.finished.all():
                return
            if step == refill:
                extent, history = longest + step, seen.history
                batch.caches = (decoder.prefill(batch.caches[0], history.tokens, history.lengths), *batch.caches[1:])
    finally:
        if kept is not None and rows == 1:
            for each, cache in zip(request.decoders, batch.caches, strict=True):
                # An interrupt may have come between a call that used up the cache and its result.
                if not cache.lengths.is_deleted():
                    # An assistant's keys are never refilled, and its last may be those of a wrong guess.
                    known = np.asarray(seen.history.tokens[0, : seen.history.lengths[0] - 1])
                    if each is decoder or each.contexts.share_keys(longest, len(known) + 1):
                        kept.keep(each, cache, known, extent)


def run_traced(request: Request) -> Progress:
    most, longest, decoder = request.max_new_tokens, request.prompts.shape[1], request.decoders[0]
    State = tuple[tuple[Cache, ...], Progress]

    def start(each: Decoder) -> Cache:
        cache = each.empty_cache(len(request.prompts), longest + most, is_traced=True)
        return steps.prefill(each.weights, cache, request.prompts, 0, request.lengths).repeated(request.search.copies)

    def decode(caches: tuple[Cache, ...], progress: Progress) -> State:
        stop = decoder.contexts.next_refill(request.lengths, progress.history.step, most)
        return _decode(decoder.weights, caches, progress, request.search, stop, request.drafter, most, None)

    def is_running(state: State) -> jax.Array:
        return (state[1].history.step < most) & ~state[1].finished.all()

    def refill_and_decode(state: State) -> State:
        (cache, *others), progress = state
        cache = steps.prefill(decoder.weights, cache, progress.history.tokens, 0, progress.history.lengths)
        return decode((cache, *others), progress)

    state = decode(request.for_each_decoder(start), request.start(longest + most))
    if any(switch < longest + most for switch in decoder.contexts.switches):
        state = lax.while_loop(is_running, refill_and_decode, state)
    return state[1]


def _decode(
    weights: Weights,
    caches: tuple[Cache, ...],
    progress: Progress,
    search: Search,
    stop: Any,
    drafter: Drafter | None,
    passes: int,
    turns: int | None,
) -> tuple[tuple[Cache, ...], Progress]:
    if drafter is not None:
        return speculation.speculate(weights, caches, progress, search, stop, drafter, np.int32(passes), turns=turns)
    cache, progress = steps.decode(weights, caches[0], progress, search, stop, turns=turns)
    return (cache,), progress
