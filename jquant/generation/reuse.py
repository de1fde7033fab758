"""Computes the keys of a prompt's beginning once: for the rows of a batch, and from one call to the next."""

import dataclasses
import threading
import weakref
from typing import Any

import jax
import numpy as np

from jquant.cache import Cache
from jquant.generation import buckets, steps
from jquant.generation.decoder import Decoder

# Sharing takes programs of its own, which fewer spared tokens than this do not repay.
_WORTH_SHARING = 128
# Nor do fewer than this repay a second cache.
_WORTH_BRANCHING = 16


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class _Entry:
    """A cache of one row that holds `tokens`.

    Attributes:
        extent: the length of the whole sequence for which the keys were computed.
        is_branch: whether it is kept for where prompts part, to which a windowed cache cannot go back.
    """

    cache: Cache
    tokens: np.ndarray
    extent: int
    shortest_rewind: int
    is_branch: bool
    weights: tuple[weakref.ref[jax.Array], ...]
    settings: Any

    def is_of(self, decoder: Decoder) -> bool:
        pairs = zip(self.weights, decoder.weights.leaves, strict=True)
        return self.settings == _settings(decoder) and all(ours() is theirs for ours, theirs in pairs)


class PromptCache:
    """Keeps the keys and values of a call for the next, which computes only what follows their common beginning.

    Pass it as `prompt_cache`, with the whole prompt each time. Any prompt or model may follow any other.

    Attributes:
        reused: how many tokens the latest prompt took from it.
    """

    def __init__(self) -> None:
        self.reused = 0
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def lend(self, decoder: Decoder, tokens: np.ndarray, extent: int, capacity: int) -> Cache:
        """The caller's own cache of `tokens`, with which a sequence of length `extent` begins."""
        lengths = np.array([extent], np.int32)
        cache, start, common = self._take(decoder, tokens, extent, capacity)
        if common - start >= _WORTH_BRANCHING:
            cache, start = decoder.prefill(cache, tokens[None, :common], lengths, start), common
            self.keep(decoder, steps.repeat(cache, 1, capacity), tokens, extent, is_branch=True)
        return decoder.prefill(cache, tokens[None], lengths, start)

    def keep(self, decoder: Decoder, cache: Cache, tokens: np.ndarray, extent: int, *, is_branch: bool = False) -> None:
        """Takes over a cache of the beginning of `tokens`, which was prefilled for a sequence of length `extent`."""
        # A call that was launched ahead has written keys past the tokens that are known.
        length = min(np.asarray(cache.lengths).item(), len(tokens))
        entry = _Entry(
            cache=cache,
            tokens=np.array(tokens[:length]),
            extent=max(extent, length),
            shortest_rewind=np.asarray(steps.shortest_rewind(cache)).item() if cache.windows else 0,
            is_branch=is_branch,
            weights=tuple(map(weakref.ref, decoder.weights.leaves)),
            settings=_settings(decoder),
        )
        with self._lock:
            alive = [old for old in self._entries if all(leaf() is not None for leaf in old.weights)]
            self._entries = [*(old for old in alive if old.is_branch != is_branch or not old.is_of(decoder)), entry]

    def _take(self, decoder: Decoder, tokens: np.ndarray, extent: int, capacity: int) -> tuple[Cache, int, int]:
        """A cache, how many of `tokens` it holds, and how many it might have held if it could be rewound."""
        with self._lock:
            shared = {
                entry: _common_length(entry.tokens, tokens)
                for entry in self._entries
                if entry.is_of(decoder) and decoder.contexts.share_keys(entry.extent, extent)
            }
            usable = {entry: length for entry, length in shared.items() if length >= max(entry.shortest_rewind, 1)}
            best, common = max(usable, key=usable.__getitem__, default=None), max(shared.values(), default=0)
            if best is not None and not best.is_branch:
                self._entries.remove(best)
        self.reused = start = 0 if best is None else usable[best]
        if best is None:
            return decoder.empty_cache(1, capacity), 0, common
        cache = steps.repeat(best.cache, 1, best.cache.capacity) if best.is_branch else best.cache
        cache = steps.rewind(cache, np.int32(start))
        return cache if cache.capacity == capacity else steps.repeat(cache, 1, capacity), start, common


def prefilled(
    decoder: Decoder, prompts: np.ndarray, lengths: np.ndarray, copies: int, capacity: int, kept: PromptCache | None
) -> Cache:
    """A cache of `copies` rows for each prompt. If that is one row in all, it is the caller who gives it to `kept`."""
    batch, shortest, longest = len(prompts), int(lengths.min()), int(lengths.max())
    if kept is not None and batch * copies == 1:
        return kept.lend(decoder, prompts[0, :-1], longest, capacity)
    shared = 0
    if decoder.source is None and decoder.contexts.share_keys(shortest, longest):
        shared = min(_common_length(prompts[0, : shortest - 1], prompt) for prompt in prompts)
    if shared and (kept is not None or (batch - 1) * shared >= _WORTH_SHARING):
        kept = kept or PromptCache()
        beginning = kept.lend(decoder, prompts[0, :shared], longest, buckets.cache_capacity(shared, 1))
        cache = steps.repeat(beginning, batch, capacity)
        kept.keep(decoder, beginning, prompts[0], longest)
        cache = decoder.prefill(cache, prompts, lengths, shared)
    else:
        if kept is not None:
            kept.reused = 0
        cache = decoder.prefill(decoder.empty_cache(batch, capacity), prompts, lengths)
    return cache if copies == 1 else steps.repeat(cache, copies, capacity)


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    return int(np.logical_and.accumulate(one[: len(other)] == other[: len(one)]).sum())


def _settings(decoder: Decoder) -> Any:
    return decoder.weights.structure, decoder.cache_dtype
