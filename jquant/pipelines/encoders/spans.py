"""Reads texts of any length in overlapping windows, for tasks whose results point into the text."""

import bisect
import dataclasses
from collections.abc import Iterator

import numpy as np

from jquant.errors import InputError, UnsupportedModelError
from jquant.pipelines.base import check_text
from jquant.pipelines.encoders.reading import Reading, Row
from jquant.pipelines.scripts import is_punctuation, starts_unspaced


@dataclasses.dataclass(frozen=True, kw_only=True)
class Span:
    """`text` is the characters from `start` to `end` of the input. An answer has no `label`."""

    text: str
    start: int
    end: int
    score: float
    label: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """`row` holds the text's `tokens` at its `positions`, between special tokens and any question."""

    row: Row
    tokens: slice
    positions: slice


@dataclasses.dataclass(frozen=True, kw_only=True)
class Document:
    """Attributes:
    offsets: `[T, 2]`, the characters of each token of the text.
    word_starts: the first token of each word.
    """

    text: str
    offsets: np.ndarray
    word_starts: list[int]
    windows: list[Window]

    def word(self, token: int) -> range:
        """All the tokens of this token's word."""
        index = bisect.bisect_right(self.word_starts, token)
        return range(self.word_starts[index - 1], [*self.word_starts, len(self.offsets)][index])

    def span(self, first: int, last: int, score: float, label: str | None = None) -> Span:
        """From the token `first` to the token `last`, without the space that some tokens carry."""
        start, end = int(self.offsets[first, 0]), int(self.offsets[last, 1])
        start = end - len(self.text[start:end].lstrip())
        text = self.text[start:end].rstrip()
        return Span(text=text, start=start, end=start + len(text), score=float(score), label=label)


class SpanReading(Reading):
    def document(self, text: str, question: str | None = None) -> Document:
        if not self.tokenizer.is_fast:
            raise UnsupportedModelError(f"{self.task} needs a tokenizer.json, which tells where each token lies.")
        texts = (text,) if question is None else (question, text)
        for part in texts:
            check_text(part)
        encoded = self.tokenizer(*texts, return_offsets_mapping=True, verbose=False)
        inside = [position for position, part in enumerate(encoded.sequence_ids()) if part == len(texts) - 1]
        body = slice(inside[0], inside[-1] + 1) if inside else slice(0, 0)
        whole = Row(ids=encoded["input_ids"], types=encoded.get("token_type_ids"))
        offsets = np.array(encoded["offset_mapping"][body])
        return Document(
            text=text,
            offsets=offsets,
            word_starts=_word_starts(text, offsets, encoded.word_ids()[body]),
            windows=list(self._windows(whole, body)) if inside else [],
        )

    def _windows(self, whole: Row, body: slice) -> Iterator[Window]:
        count = body.stop - body.start
        others = len(whole.ids) - count
        room = count if self.max_length is None else self.max_length - others
        if room < min(count, others):
            raise InputError(f"The question takes {others} of the model's {self.max_length} tokens; shorten it.")
        overlap = room // 4
        for start in range(0, max(count - overlap, 1), room - overlap):
            stop = min(start + room, count)

            def cut(values: list[int], start: int = start, stop: int = stop) -> list[int]:
                return values[: body.start] + values[body][start:stop] + values[body.stop :]

            row = Row(ids=cut(whole.ids), types=whole.types and cut(whole.types))
            yield Window(row=row, tokens=slice(start, stop), positions=slice(body.start, body.start + stop - start))


def _word_starts(text: str, offsets: np.ndarray, words: list[int]) -> list[int]:
    """Some tokenizers split only at spaces, so closing punctuation and unspaced scripts are split here."""
    starts, closing = [], True
    for token in reversed(range(len(words))):
        piece = text[offsets[token, 0] : offsets[token, 1]]
        is_first = token == 0 or words[token] != words[token - 1]
        closing = closing and is_punctuation(piece)
        # The tokens for the bytes of one character all lie on it.
        if is_first or (offsets[token, 0] >= offsets[token - 1, 1] and (closing or starts_unspaced(piece))):
            starts.append(token)
        closing = closing or is_first
    return starts[::-1]
