"""The control tokens that steer a speech decoder."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jquant.checkpoints.configs import import_transformers
from jquant.errors import CheckpointError, InputError

# English-only vocabularies are smaller.
_MULTILINGUAL_SIZE = 51865


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """Text tokens come first, then `end` and the other controls, and after `no_timestamps` one for each frame.

    Attributes:
        languages: the token of each language's code; empty for a model that knows only English.
    """

    tokenizer: Any
    end: int
    start: int
    translate: int
    transcribe: int
    previous: int
    no_timestamps: int
    languages: Mapping[str, int]

    @classmethod
    def read(cls, tokenizer: Any, generation: Mapping[str, Any], size: int) -> "Vocabulary":
        """From the tokenizer, since many fine-tuned checkpoints lack these entries of the generation config."""
        known = tokenizer.get_vocab()
        names = ("endoftext", "startoftranscript", "translate", "transcribe", "startofprev", "notimestamps")
        if missing := [name for name in names if f"<|{name}|>" not in known]:
            raise CheckpointError(f"The tokenizer has no token <|{missing[0]}|>; use the one made for this model.")
        end, start, translate, transcribe, previous, no_timestamps = (known[f"<|{name}|>"] for name in names)
        is_multilingual = generation.get("is_multilingual", "lang_to_id" in generation or size >= _MULTILINGUAL_SIZE)
        tags = generation.get("lang_to_id") or {tag: token for tag, token in known.items() if start < token < translate}
        return cls(
            tokenizer=tokenizer,
            end=end,
            start=start,
            translate=translate,
            transcribe=transcribe,
            previous=previous,
            no_timestamps=no_timestamps,
            languages={tag.strip("<|>"): token for tag, token in tags.items()} if is_multilingual else {},
        )

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def language_code(self, language: str) -> str:
        """The code for a code or an English name."""
        code, codes = str(language).strip("<|>").lower(), sorted(self.languages) or ["en"]
        if code not in codes:
            code = import_transformers().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE.get(code, code)
        if code not in codes:
            raise InputError(f"This model has no language {language!r}; choose from {', '.join(codes)}.")
        return code

    def opening(self, language: str, *, translate: bool) -> list[int]:
        if not self.languages:
            return [self.start]
        return [self.start, self.languages[language], self.translate if translate else self.transcribe]

    def encode(self, text: str) -> list[int]:
        """Text tokens only, even for text that spells a control token."""
        pieces = text.replace("<|", "<\0|").split("\0")
        return [token for piece in pieces for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        # The tokenizer's own `decode` also deletes any text that looks like a timestamp.
        return self.tokenizer.backend_tokenizer.decode(list(tokens))
