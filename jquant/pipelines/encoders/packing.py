"""Lays texts end to end in one row, so that an encoder computes almost no padding and compiles for few shapes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jquant import programs, specs
from jquant.generation.buckets import source_length
from jquant.generation.steps import Weights
from jquant.models import Transformer
from jquant.models.heads import Classifier
from jquant.models.io import StackInputs
from jquant.pipelines.batching import power_of_two_within

# Enough for full speed in the matmuls, while the activations still fit the processor's caches.
_TOKENS = 512
# How many texts are tried for the end of a row.
_LOOKAHEAD = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pack:
    """The texts at `indices`, which lie from each of the `edges` to the next."""

    indices: list[int]
    edges: list[int]

    @property
    def width(self) -> int:
        return source_length(self.edges[-1])

    def join(self, items: Sequence[Sequence[int]]) -> np.ndarray:
        """`[1, width]`: this pack's share of all `items`, with zeros behind it."""
        row = np.zeros((1, self.width), np.int32)
        row[0, : self.edges[-1]] = list(itertools.chain.from_iterable(items[index] for index in self.indices))
        return row

    def spans(self) -> np.ndarray:
        """`[1, width, 2]`: where each token's text starts and ends. The span of padding is empty."""
        spans = np.full((1, self.width, 2), self.edges[-1], np.int32)
        for start, end in itertools.pairwise(self.edges):
            spans[0, start:end] = start, end
        return spans

    def split(self, results: np.ndarray) -> list[np.ndarray]:
        """Each text's share of `[1, width, ...]`."""
        return [results[0, start:end] for start, end in itertools.pairwise(self.edges)]


def packs(lengths: Sequence[int], most_texts: int) -> Iterator[Pack]:
    """Packs that hold every text once. A text that is longer than a row has one to itself."""
    upcoming, waiting = iter(range(len(lengths))), list[int]()
    while waiting := waiting + list(itertools.islice(upcoming, _LOOKAHEAD + most_texts - len(waiting))):
        room = _TOKENS
        if len(waiting) > most_texts:
            # Short texts fill a narrower row, where they would leave a wide one partly empty.
            room = power_of_two_within(min(room, sum(lengths[index] for index in waiting[:most_texts])))
        indices, edges, skipped = list[int](), [0], []
        for index in waiting:
            if not indices or (len(indices) < most_texts and edges[-1] + lengths[index] <= room):
                indices.append(index)
                edges.append(edges[-1] + lengths[index])
            else:
                skipped.append(index)
        waiting = skipped
        yield Pack(indices=indices, edges=edges)


def can_pack(model: Transformer, *, labelled: bool) -> bool:
    """Only the CPU's attention kernels skip the other texts of a row, and a mesh shares out rows."""
    if model.backend != "cpu" or model.mesh is not None or model.encoder is None:
        return False
    reads_last = isinstance(getattr(model.spec.head, "pooling", None), specs.LastOccurrence)
    return not labelled or (model.decoder is None and not reads_last)


def run_packs(
    model: Transformer,
    weights: Weights,
    ids: Sequence[list[int]],
    types: Sequence[list[int]] | None,
    most_texts: int,
    *,
    labelled: bool,
) -> Iterator[tuple[Pack, jax.Array]]:
    """Each pack, with `[1, width, ...]`: the encoder's states, or if `labelled` what the classifier makes of each."""
    frontend = model.spec.encoder and model.spec.encoder.frontend
    assert isinstance(frontend, specs.Tokens)
    for pack in packs([len(row) for row in ids], most_texts):
        spans = pack.spans()
        positions = np.arange(pack.width) - spans[..., 0]
        positions[:, pack.edges[-1] :] = 0
        inputs = model.check_inputs(
            pack.join(ids),
            position_ids=positions + frontend.first_position,
            token_type_ids=None if types is None else pack.join(types),
        )
        yield pack, _run(weights, inputs, spans, labelled)


@functools.partial(programs.jit, static_argnums=3)
def _run(weights: Weights, inputs: StackInputs, spans: Any, labelled: bool) -> jax.Array:
    model, inputs = weights.model(), dataclasses.replace(inputs, spans=spans)
    assert model.encoder is not None
    states = model.encoder(inputs, model.embedding, model.dtype, model.backend).last_hidden_state
    if not labelled:
        return states
    assert isinstance(model.head, Classifier)
    return model.head(states)
