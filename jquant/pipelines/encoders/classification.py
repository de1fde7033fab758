"""Labels for whole texts, and scores for pairs."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy

from jquant.pipelines.base import as_items, check_count, is_text
from jquant.pipelines.encoders import modules
from jquant.pipelines.encoders.reading import Pair, Reading, as_pairs, is_pair


@dataclasses.dataclass(frozen=True, kw_only=True)
class Label:
    label: str
    score: float


class _Scoring(Reading):
    def _item_logits(self, items: Sequence[str | Pair], truncate: bool) -> list[np.ndarray]:
        cut_at = modules.length_limit(self) or (self.max_length if truncate else None)
        logits = dict(self.logits(self.tokenize(items, cut_at)))
        return [logits[index] for index in range(len(items))]


class Classification(_Scoring):
    def __call__(
        self, texts: Any, second: str | Iterable[str] | None = None, *, top_k: int | None = None, truncate: bool = False
    ) -> Any:
        """The likeliest `Label` of a text or a pair, or of each of a list.

        Args:
            second: the second text of each pair, if `texts` holds only the first.
            top_k: give a list of this many labels instead, the likeliest first.
            truncate: cut the end of a text that is too long for the model, which is otherwise an error.
        """
        if top_k is not None:
            check_count("top_k", top_k)
        if second is None:
            items, single = as_items(texts, lambda item: is_text(item) or is_pair(item), "a text or a pair as a tuple")
        else:
            items, single = as_pairs(texts, second)
        ranked = [self._ranked(logits) for logits in self._item_logits(items, truncate)]
        results = [labels[0] if top_k is None else labels[:top_k] for labels in ranked]
        return results[0] if single else results

    def _ranked(self, logits: np.ndarray) -> list[Label]:
        problem = self.config.get("problem_type")
        if problem == "regression":
            scores = logits
        elif problem == "multi_label_classification" or len(logits) == 1:
            scores = scipy.special.expit(logits)
        else:
            scores = scipy.special.softmax(logits)
        names = self.labels(len(logits))
        return [Label(label=names[index], score=float(scores[index])) for index in np.argsort(-logits, kind="stable")]


class Ranking(_Scoring):
    def __call__(
        self, queries: Any, documents: str | Iterable[str] | None = None, *, truncate: bool = False
    ) -> float | list[float]:
        """How well each document fits its query, in the order given. Pairs may also come as tuples."""
        pairs, single = as_pairs(queries, documents)
        activation = modules.score_activation(self)
        scores = [float(activation(logits)[0]) for logits in self._item_logits(pairs, truncate)]
        return scores[0] if single else scores

    def rank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> list[tuple[int, float]]:
        """The index and the score of each document, the best first."""
        pairs, _ = as_pairs(query, documents)
        logits = [logits[0] for logits in self._item_logits(pairs, truncate)]
        activation = modules.score_activation(self)
        # By logit, since a sigmoid rounds the best scores to one value.
        order = sorted(range(len(pairs)), key=lambda index: -logits[index])
        return [(index, float(activation(logits[index]))) for index in order]
