"""Tokenizes texts and pairs of texts, and runs a model over them in batches."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jquant.errors import InputError
from jquant.generation.steps import Weights
from jquant.models import Output
from jquant.pipelines.base import Pipeline, as_items, check_finite, check_text, is_text
from jquant.pipelines.batching import Batch, batches
from jquant.pipelines.encoders import packing
from jquant.pipelines.encoders.flattening import FlatModel

type Pair = tuple[str, str]
# Reading these waits for a batch that has been started.
type _Results = Iterator[tuple[int, np.ndarray]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    ids: list[int]
    types: list[int] | None


class Reading(Pipeline):
    """A pipeline whose model reads each text once."""

    @functools.cached_property
    def max_length(self) -> int | None:
        """The most tokens that the model can take."""
        stack = self.model.spec.encoder or self.model.spec.decoder
        assert stack is not None
        return stack.max_length

    def tokenize(self, items: Sequence[str | Pair], cut_at: int | None) -> list[Row]:
        """A row for each item. Those longer than the model's limit are an error, unless `cut_at` shortens them."""
        for item in items:
            for text in [item] if isinstance(item, str) else item:
                check_text(text)
        if not items:
            return []
        encoded = self.tokenizer(list(items), truncation=cut_at is not None, max_length=cut_at, verbose=False)
        types = encoded.get("token_type_ids", [None] * len(items))
        for index, ids in enumerate(encoded["input_ids"]):
            if not ids:
                raise InputError(f"Text {index + 1} is empty; give it at least one word.")
            if self.max_length is not None and len(ids) > self.max_length:
                raise InputError(
                    f"Text {index + 1} has {len(ids)} tokens, and the model takes {self.max_length}. "
                    "Split it, or allow its end to be cut with the truncate option."
                )
        return [Row(ids=ids, types=kinds) for ids, kinds in zip(encoded["input_ids"], types, strict=True)]

    def states(self, rows: Sequence[Row]) -> Iterator[tuple[int, np.ndarray]]:
        """Each row's index and its last hidden states `[T, D]`, those of the encoder if there is one."""
        return self._run(rows, labelled=False)

    def logits(self, rows: Sequence[Row]) -> Iterator[tuple[int, np.ndarray]]:
        """Each row's index and its logits: `[labels]`, `[T, labels]`, or `[T, 2]` for the edges of a span."""
        return self._run(rows, labelled=True)

    def labels(self, count: int) -> list[str]:
        names = self.config.get("id2label") or {}
        return [str(names.get(str(index), f"LABEL_{index}")) for index in range(count)]

    def _run(self, rows: Sequence[Row], *, labelled: bool) -> Iterator[tuple[int, np.ndarray]]:
        ids = [row.ids for row in rows]
        types = [row.types for row in rows if row.types is not None and self._has_types] or None
        start = self._packed if packing.can_pack(self.model, labelled=labelled) else self._padded
        with self.progress_bar(len(rows), "texts") as bar:
            # The next batch is started before this one is read, so that the device never waits for the host.
            for results, _ in itertools.pairwise(itertools.chain(start(ids, types, labelled), [iter(())])):
                for index, result in results:
                    yield index, check_finite(result)
                    bar.update()

    def _packed(self, ids: list[list[int]], types: list[list[int]] | None, labelled: bool) -> Iterator[_Results]:
        is_pooled = labelled and getattr(self.model.spec.head, "pooling", None) is not None

        def read(pack: packing.Pack, output: jax.Array) -> _Results:
            for index, result in zip(pack.indices, pack.split(np.asarray(output, np.float32)), strict=True):
                yield index, result[0] if is_pooled else result

        started = packing.run_packs(self.model, self._weights(), ids, types, self.batch_size, labelled=labelled)
        return itertools.starmap(read, started)

    def _weights(self) -> Weights:
        flat: FlatModel | None = vars(self).get("_flat")
        if flat is None or not flat.is_current():
            flat = vars(self)["_flat"] = FlatModel(self.model)
        return flat.weights

    def _padded(self, ids: list[list[int]], types: list[list[int]] | None, labelled: bool) -> Iterator[_Results]:
        def read(batch: Batch, output: Output) -> _Results:
            if output.start_logits is not None and output.end_logits is not None and labelled:
                results = np.stack([np.asarray(output.start_logits), np.asarray(output.end_logits)], axis=-1)
            else:
                results = np.asarray(output.logits if labelled else output.last_hidden_state, np.float32)
            for index, result in zip(batch.indices, results, strict=False):
                yield index, result[: len(ids[index])] if result.ndim > 1 else result

        forward: Callable[..., Output] = self.model
        if not labelled:
            forward = self.model.encode if self.model.encoder else functools.partial(self.model, logits_to_keep=1)
        for batch in batches([len(row) for row in ids], self.batch_size, self.model.backend):
            extra = {} if types is None else {"token_type_ids": batch.pad(types)}
            yield read(batch, forward(batch.pad(ids), batch.mask(ids), **extra))

    @functools.cached_property
    def _has_types(self) -> bool:
        # A tokenizer may mark the second text of a pair for a model that has no use for it.
        encoder = self.model.spec.encoder
        return encoder is not None and (getattr(encoder.frontend, "num_token_types", None) or 0) > 1


def is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(is_text, value))


def as_pairs(first: Any, second: str | Iterable[str] | None) -> tuple[list[Pair], bool]:
    """Pairs given as tuples, or as their first and second texts, where one text goes with each of a list."""
    if second is None:
        return as_items(first, is_pair, "a pair of texts as a tuple")
    (firsts, one_first), (seconds, one_second) = (as_items(side, is_text, "a text") for side in (first, second))
    firsts, seconds = firsts * (len(seconds) if one_first else 1), seconds * (len(firsts) if one_second else 1)
    if len(firsts) != len(seconds):
        raise InputError(f"{len(firsts)} texts cannot be paired with {len(seconds)}; give as many of each, or one.")
    return list(zip(firsts, seconds, strict=True)), one_first and one_second
