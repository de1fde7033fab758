"""Guesses the tokens that a text's masks stand for."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from jquant import programs
from jquant.errors import InputError
from jquant.models import Transformer
from jquant.models.heads import LanguageHead
from jquant.pipelines.base import as_items, check_count, check_finite, is_text
from jquant.pipelines.batching import filled
from jquant.pipelines.encoders.reading import Reading


@dataclasses.dataclass(frozen=True, kw_only=True)
class Candidate:
    text: str
    token: int
    score: float


class MaskFilling(Reading):
    def __call__(self, texts: str | Iterable[str], *, top_k: int = 5, truncate: bool = False) -> Any:
        """For a text, or each of a list: a list of the `top_k` likeliest `Candidate`s for each of its masks."""
        check_count("top_k", top_k)
        items, single = as_items(texts, is_text, "a text")
        rows, mask = self.tokenize(items, self.max_length if truncate else None), self.tokenizer.mask_token
        masks = [np.flatnonzero(np.equal(row.ids, self.tokenizer.mask_token_id)).tolist() for row in rows]
        for number, (text, positions) in enumerate(zip(items, masks, strict=True), 1):
            if not positions:
                where = " within the model's length" if mask and mask in text else ""
                raise InputError(f"Text {number} has no {mask}{where}; put one where a word is to be guessed.")
        results: list[list[list[Candidate]]] = [[] for _ in items]
        for index, states in self.states(rows):
            # Logits for every position of a batch would take gigabytes.
            logits = np.asarray(_head(self.model.anonymous(), states[filled(masks[index])]))
            scores = scipy.special.softmax(check_finite(logits[: len(masks[index])]), axis=-1)
            results[index] = [self._candidates(row, top_k) for row in scores]
        return results[0] if single else results

    def _candidates(self, scores: np.ndarray, count: int) -> list[Candidate]:
        best = np.argpartition(-scores, min(count, len(scores)) - 1)[:count]
        return [
            Candidate(text=self.tokenizer.decode([token]).strip(), token=token, score=float(scores[token]))
            for token in best[np.argsort(-scores[best])].tolist()
        ]


@programs.jit
def _head(model: Transformer, states: jax.Array | np.ndarray) -> jax.Array:
    assert isinstance(model.head, LanguageHead) and model.embedding is not None
    return model.head(jnp.asarray(states, model.dtype), model.embedding)
