"""Labels for words, such as named entities."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import scipy

from jquant.pipelines.base import as_items, is_text
from jquant.pipelines.encoders.spans import Document, Span, SpanReading

# Begin, inside, end or last, and single or unit.
_TAG = re.compile(r"([BIELSU])-(.+)")


class TokenLabelling(SpanReading):
    def __call__(self, texts: str | Iterable[str], *, group: bool = True) -> list[Span] | list[list[Span]]:
        """The labelled spans of a text of any length, or of each of a list. A word has its first token's label.

        Args:
            group: join words tagged B-, I- and so on into entities, and leave out those tagged O.
        """
        items, single = as_items(texts, is_text, "a text")
        documents = [self.document(text) for text in items]
        rows = [window.row for document in documents for window in document.windows]
        outputs = dict(self.logits(rows))
        in_order = (outputs[index] for index in range(len(rows)))
        results = [self._words(document, in_order) for document in documents]
        if group:
            # A model that has no label for "outside" tags every word, as with parts of speech.
            joins_bare = "O" in (self.config.get("id2label") or {}).values()
            results = [
                list(entities(text, words, joins_bare=joins_bare)) for text, words in zip(items, results, strict=True)
            ]
        return results[0] if single else results

    def _words(self, document: Document, outputs: Iterator[np.ndarray]) -> list[Span]:
        if not document.windows:
            return []
        parts, done = [], 0
        for window, following in zip(document.windows, [*document.windows[1:], None], strict=True):
            # Each token is judged in the window where it lies farthest from an edge.
            until = window.tokens.stop if following is None else (following.tokens.start + window.tokens.stop) // 2
            parts.append(next(outputs)[window.positions][done - window.tokens.start : until - window.tokens.start])
            done = until
        scores = scipy.special.softmax(np.concatenate(parts), axis=-1)
        names, firsts = self.labels(scores.shape[1]), document.word_starts
        spans = (
            document.span(first, stop - 1, scores[first].max(), names[scores[first].argmax()])
            for first, stop in zip(firsts, [*firsts[1:], len(scores)], strict=True)
        )
        return [span for span in spans if span.text]


def entities(text: str, words: list[Span], *, joins_bare: bool) -> Iterator[Span]:
    """`joins_bare` says whether neighbours with the same label, and no tag such as B- before it, are one entity."""
    groups: list[tuple[str, list[Span]]] = []
    open_kind = None
    for word in words:
        assert word.label is not None
        match = _TAG.fullmatch(word.label)
        tag, kind = match.groups() if match else ("I" if joins_bare and word.label != "O" else "S", word.label)
        if tag in "IEL" and kind == open_kind:
            groups[-1][1].append(word)
        elif word.label != "O":
            groups.append((kind, [word]))
        open_kind = kind if tag in "BI" else None
    for kind, members in groups:
        start, end, score = members[0].start, members[-1].end, float(np.mean([word.score for word in members]))
        yield Span(text=text[start:end], start=start, end=end, score=score, label=kind)
