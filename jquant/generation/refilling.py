"""Decodes a queue of prompts in one batch, in which the next prompt takes the rows of one that has ended.

A prompt's place in the batch is a seat. The progress and the search have an axis of seats in front, so each prompt
counts its own steps, has its own limits and random numbers, and gets the result that it would get alone.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jquant.cache import Cache
from jquant.generation import buckets, steps
from jquant.generation.decoder import placed
from jquant.generation.drivers import Batch
from jquant.generation.history import NO_TOKEN
from jquant.generation.request import Request
from jquant.generation.reuse import PromptCache, prefilled
from jquant.generation.search import Progress
from jquant.generation.speculation import Lookup


@dataclasses.dataclass(kw_only=True, eq=False)
class _Job:
    request: Request
    step: int = 0
    result: Progress | None = None

    @property
    def next_stop(self) -> int:
        request = self.request
        return int(request.decoders[0].contexts.next_refill(request.lengths, self.step, request.max_new_tokens))


def run_queue(requests: Iterable[Request], rows: int) -> Iterator[tuple[Request, Progress]]:
    """Each request of one prompt with its last progress, in their order."""
    shared = PromptCache()
    for _, alike in itertools.groupby(requests, _program):
        yield from _run_alike(alike, rows, shared)


def _run_alike(requests: Iterator[Request], rows: int, shared: PromptCache) -> Iterator[tuple[Request, Progress]]:
    first = next(requests)
    most = max(rows // first.search.copies, 1)
    ahead = [first, *itertools.islice(requests, most - 1)]
    seats = _Seats(min(most, 1 << (len(ahead) - 1).bit_length()), shared)
    waiting = itertools.chain(ahead, requests)
    jobs: collections.deque[_Job] = collections.deque()
    while True:
        # An empty seat comes first, so that no prompt is drawn without one.
        for seat, request in zip(seats.empty(), waiting, strict=False):
            jobs.append(job := _Job(request=request))
            seats.admit(seat, job)
        if not jobs:
            return
        seats.advance()
        while jobs and (result := jobs[0].result) is not None:
            yield jobs.popleft().request, result


class _Seats:
    def __init__(self, count: int, shared: PromptCache) -> None:
        self._jobs: list[_Job | None] = [None] * count
        self._shared = shared
        self._batch: Batch | None = None

    def empty(self) -> list[int]:
        return [seat for seat, job in enumerate(self._jobs) if job is None]

    def admit(self, seat: int, job: _Job) -> None:
        request, length = job.request, job.request.prompts.shape[1]
        capacity = buckets.cache_capacity(length, 1)
        kept = None if request.decoders[0].source is not None else request.prompt_cache or self._shared
        caches = request.for_each_decoder(
            lambda each: prefilled(each, request.prompts, request.lengths, 1, capacity, kept)
        )
        batch = self._batch = self._batch or self._open(request, caches)
        batch.reserve(length + 1)
        self._put(seat, caches, request.start(batch.caches[0].capacity), request)
        self._jobs[seat] = job
        batch.drafter = self._drafter(request)
        if kept is not None:
            for decoder, cache in zip(request.decoders, caches, strict=True):
                kept.keep(decoder, cache, request.prompts[0], length)

    def advance(self) -> None:
        """Runs until a prompt has ended, or for a short while."""
        assert self._batch is not None
        ranges = [(job.step, job.next_stop, job.request.prompts.shape[1]) if job else (0, 0, 0) for job in self._jobs]
        step, stop, length = np.array(ranges).T
        seen = self._batch.advance(step, stop, length)
        for seat, job in enumerate(self._jobs):
            if job is None:
                continue
            job.step = int(seen.history.step[seat])
            if job.step == job.request.max_new_tokens or seen.finished[seat].all():
                job.result, self._jobs[seat] = _of_seat(seen, seat), None
            elif job.step == stop[seat]:
                self._refill(seat, job.request, _of_seat(seen, seat))

    def _open(self, request: Request, caches: tuple[Cache, ...]) -> Batch:
        seats, copies = len(self._jobs), request.search.copies
        capacity = buckets.cache_capacity(max(request.prompts.shape[1], buckets.LEAST_QUEUE_CAPACITY), seats * copies)
        start = placed((request.start(capacity), request.search), caches[0])
        caches, (progress, search) = steps.open_seats(caches, start, seats=seats, copies=copies, capacity=capacity)
        return Batch(
            decoder=request.decoders[0],
            caches=caches,
            progress=progress,
            search=search,
            drafter=None,
            rows=seats * copies,
        )

    def _put(self, seat: int, caches: tuple[Cache, ...], progress: Progress, request: Request) -> None:
        batch = self._batch
        assert batch is not None
        seated = (_seated(*pair, seat, request.search.copies) for pair in zip(batch.caches, caches, strict=False))
        batch.caches = (*seated, *batch.caches[len(caches) :])
        new = placed((progress, request.search), caches[0])
        batch.progress, batch.search = steps.seat_state((batch.progress, batch.search), new, np.int32(seat))

    def _refill(self, seat: int, request: Request, progress: Progress) -> None:
        decoder, history = request.decoders[0], progress.history
        cache = decoder.empty_cache(len(history.tokens), history.tokens.shape[1])
        self._put(seat, (decoder.prefill(cache, history.tokens, history.lengths),), progress, request)

    def _drafter(self, request: Request) -> Any:
        """A lookup in an encoder's text needs that of every seat."""
        if not isinstance(request.drafter, Lookup) or request.drafter.source is None:
            return request.drafter
        sources: list[Any] = [(job.request if job else request).drafter for job in self._jobs]
        joined: Any = np.full((len(sources), max(each.source.shape[1] for each in sources)), NO_TOKEN, np.int32)
        for row, each in zip(joined, sources, strict=True):
            row[: each.source.shape[1]] = each.source[0]
        return dataclasses.replace(request.drafter, source=joined)


def _seated(cache: Cache, new: Cache, seat: int, copies: int) -> Cache:
    room, needed = (max((layer.capacity for layer in each.memory.values()), default=0) for each in (cache, new))
    cache = cache if needed <= room else steps.grow_memory(cache, needed)
    return steps.seat_cache(cache, new, np.int32(seat), copies=copies)


def _of_seat(progress: Progress, seat: int) -> Progress:
    return jax.tree.map(lambda leaf: np.array(leaf[seat]), progress)


def _program(request: Request) -> Any:
    """Equal for requests that can share a batch."""
    leaves, structure = jax.tree.flatten(request.search)
    return (
        structure,
        list(map(jax.typeof, leaves)),
        jax.tree.structure(request.drafter),
        [(decoder.weights, decoder.cache_dtype) for decoder in request.decoders],
        request.options.output_logprobs,
    )
