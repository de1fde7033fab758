"""Times words by where the decoder's cross-attention looks while it reads them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy

from jquant import specs
from jquant.errors import CheckpointError
from jquant.pipelines.scripts import is_punctuation, starts_unspaced

type Heads = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordTokens:
    """The tokens from `first` to `stop` are spoken; punctuation after them is in `text` but takes no time."""

    text: str
    first: int
    stop: int


def alignment_heads(decoder: specs.StackSpec, named: Sequence[Sequence[int]] | None) -> Heads:
    """The layer and head of those that the checkpoint names, or else of all in the decoder's upper half."""
    bodies = (branch.body for block in decoder.blocks for branch in block.branches)
    counts = [body.num_heads for body in bodies if isinstance(body, specs.CrossAttention)]
    every = [(layer, head) for layer, count in enumerate(counts) for head in range(count)]
    if not named:
        return tuple(pair for pair in every if pair[0] >= len(counts) // 2)
    if absent := [pair for pair in named if tuple(pair) not in every]:
        raise CheckpointError(
            f"alignment_heads names {absent[0]}, which the decoder lacks; fix generation_config.json."
        )
    return tuple((layer, head) for layer, head in named)


def token_frames(weights: np.ndarray, filter_width: int) -> np.ndarray:
    """The frame at which each token starts, from the weights `[heads, T, S]` of the positions that predict them."""
    affinity = np.zeros(weights.shape[1:])
    for head in weights:
        head = head / np.maximum(head.sum(1, keepdims=True), 1e-20)
        head = (head - head.mean(0)) / np.maximum(head.std(0), 1e-20)
        affinity += scipy.ndimage.median_filter(head, size=(1, filter_width), mode="mirror")
    return cheapest_path(-affinity / len(weights))


def cheapest_path(costs: np.ndarray) -> np.ndarray:
    """Dynamic time warping from corner to corner of `[T, S]`: the column at which the path enters each row."""
    totals = np.full((costs.shape[0] + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    entries = np.zeros(costs.shape, int)
    for row, cost in enumerate(costs):
        # Entering at column k and moving right to j costs a difference of running sums, so one running minimum over k
        # does the whole row.
        running = np.cumsum(cost)
        entering = np.minimum(totals[row, :-1], totals[row, 1:]) - (running - cost)
        best = np.minimum.accumulate(entering)
        totals[row + 1, 1:] = best + running
        entries[row] = np.maximum.accumulate(np.where(entering == best, np.arange(len(cost)), 0))
    starts, column = np.zeros(len(costs), int), costs.shape[1] - 1
    for row in reversed(range(len(costs))):
        starts[row] = column = entries[row, column]
        column -= totals[row, column] <= totals[row, column + 1]
    return starts


def split_words(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[WordTokens]:
    words: list[WordTokens] = []
    for text, first, stop in _whole_characters(tokens, decode):
        last = words[-1] if words else None
        if last is None or (last.text.strip() and (text[:1].isspace() or starts_unspaced(text))):
            words.append(WordTokens(text=text, first=first, stop=stop))
        else:
            words[-1] = WordTokens(
                text=last.text + text, first=last.first, stop=last.stop if is_punctuation(text) else stop
            )
    return [dataclasses.replace(word, text=word.text.strip()) for word in words if word.text.strip()]


def _whole_characters(tokens: Sequence[int], decode: Callable[[Sequence[int]], str]) -> Iterator[tuple[str, int, int]]:
    """The shortest runs of tokens that do not end inside a character."""
    first = 0
    for stop in range(1, len(tokens) + 1):
        text = decode(tokens[first:stop])
        if not text.endswith("\ufffd") or stop == len(tokens):
            yield text, first, stop
            first = stop
