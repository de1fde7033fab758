"""Finds the answer to a question in a text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy

from jquant.errors import InputError
from jquant.pipelines.base import check_count
from jquant.pipelines.encoders.reading import as_pairs
from jquant.pipelines.encoders.spans import Span, SpanReading


class QuestionAnswering(SpanReading):
    def __call__(
        self, questions: Any, contexts: str | Iterable[str] | None = None, *, max_answer_tokens: int = 30
    ) -> Span | list[Span]:
        """The likeliest span of each context, which may have any length. Pairs may also come as tuples."""
        check_count("max_answer_tokens", max_answer_tokens)
        pairs, single = as_pairs(questions, contexts)
        documents = [self.document(context, question) for question, context in pairs]
        for number, ((question, _), document) in enumerate(zip(pairs, documents, strict=True), 1):
            if not question.strip() or not document.windows:
                raise InputError(f"Pair {number} needs both a question and a text to find the answer in.")
        windows = [(index, window) for index, document in enumerate(documents) for window in document.windows]
        best: dict[int, tuple[float, Span]] = {}
        for row, logits in self.logits([window.row for _, window in windows]):
            index, window = windows[row]
            inside = logits[window.positions]
            first, last = _best_span(inside, max_answer_tokens)
            # Logits compare across windows, while a window without the answer still has probabilities that sum to 1.
            strength = inside[first, 0] + inside[last, 1]
            if index not in best or strength > best[index][0]:
                # The first token stands for no answer.
                score = np.exp(strength - scipy.special.logsumexp(np.vstack([logits[:1], inside]), axis=0).sum())
                document, offset = documents[index], window.tokens.start
                best[index] = (
                    strength,
                    document.span(document.word(first + offset)[0], document.word(last + offset)[-1], score),
                )
        answers = [best[index][1] for index in range(len(pairs))]
        return answers[0] if single else answers


def _best_span(logits: np.ndarray, most_tokens: int) -> tuple[int, int]:
    """The first and the last token, given start and end logits `[T, 2]`."""
    positions = np.arange(len(logits))
    extent = positions - positions[:, None]
    is_allowed, sums = (extent >= 0) & (extent < most_tokens), logits[:, :1] + logits[:, 1]
    best = int(np.where(is_allowed, sums, -np.inf).argmax())
    return divmod(best, len(logits))
