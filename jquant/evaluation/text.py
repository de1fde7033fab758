"""Plain text, cut into windows."""

import dataclasses
from typing import Any

import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.evaluation import batches
from jquant.evaluation.batches import Batch
from jquant.models import Transformer
from jquant.pipelines import pipeline

_DEFAULT_LENGTH = 512
# A masked language model is trained with about this many tokens to each hidden one.
_MASK_PERIOD = 7


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text:
    """Disjoint windows from the start of a text. What does not fill a window is dropped.

    A decoder predicts each next token. An encoder-decoder reads the first half of a window and predicts the second.
    A masked language model predicts every seventh token, which is hidden from it.

    Attributes:
        windows: at most this many are used; None for all.
        length: tokens in a window, special ones included; by default 512, or the model's limit if that is less.
    """

    text: str
    windows: int | None = 16
    length: int | None = None

    def __post_init__(self) -> None:
        if self.windows is not None and self.windows < 1:
            raise InputError(f"windows is {self.windows}; it must be at least 1.")

    def scores(self, model: Transformer) -> dict[str, float]:
        return {}

    def batch(self, model: Transformer) -> Batch:
        spec = model.spec
        if batches.hears_speech(model):
            raise InputError("This is a speech model; evaluate it on audio files and their transcripts.")
        if not isinstance(spec.head, specs.LanguageHead):
            raise InputError("This model has no language head, so it has no perplexity; evaluate one that has.")
        if spec.encoder is not None and getattr(spec.encoder.frontend, "vocabulary", None) is not None:
            raise InputError("This model reads one vocabulary and writes another; evaluate it on translations.")
        tokenizer = pipeline(model).tokenizer
        limits = position_limits(spec)
        length = min([_DEFAULT_LENGTH, *limits]) if self.length is None else self.length
        if limits and length > min(limits):
            raise InputError(f"A window of {length} tokens is past the model's limit; use a length of {min(limits)}.")
        before, after = batches.special_tokens(tokenizer)
        # An end token after each window would be scored as if the text had it.
        after = [] if spec.encoder is None else after
        rows = self._cut(tokenizer, length, special=len(before) + len(after))
        if spec.encoder is not None and spec.decoder is not None:
            half = rows.shape[1] // 2
            sources = batches.text_sources([[*before, *row[:half], *after] for row in rows])
            prompts = [batches.decoder_prefix(model) + before] * len(rows)
            return batches.answers(sources, prompts, rows[:, half:].tolist())
        windows = np.array([[*before, *row, *after] for row in rows])
        if spec.encoder is None:
            return batches.continuations(windows)
        if tokenizer.mask_token_id is None:
            raise InputError("This encoder's tokenizer has no mask token, so there is nothing for it to predict.")
        hidden = np.zeros(windows.shape, bool)
        hidden[:, len(before) + 1 : length - len(after) : _MASK_PERIOD] = True
        return batches.blanks(windows, hidden, tokenizer.mask_token_id)

    def _cut(self, tokenizer: Any, length: int, *, special: int) -> np.ndarray:
        size = length - special
        if size < 2:
            raise InputError(f"A window of {length} tokens is too short; use a length of at least {special + 2}.")
        ids = tokenizer(self.text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(ids) < size:
            raise InputError(
                f"The text has {len(ids)} tokens, too few for a window of {length}; use more text or a smaller length."
            )
        return np.reshape(ids[: len(ids) // size * size], (-1, size))[: self.windows]


def position_limits(spec: specs.ModelSpec) -> list[int]:
    """The sizes of the model's position tables."""
    return [stack.max_length for stack in (spec.encoder, spec.decoder) if stack and stack.max_length]
