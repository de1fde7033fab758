"""Continues or answers prompts."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from jquant.errors import InputError
from jquant.generation import stream
from jquant.models import Transformer

_DEFAULT_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some new text, the tokens that came with it, and when they came by `time.perf_counter`."""

    text: str
    tokens: list[int]
    time: float


@dataclasses.dataclass(frozen=True)
class TextGeneration:
    model: Transformer
    tokenizer: Any

    def __call__(self, prompts: str | Sequence[str], *, chat: bool | None = None, **options: Any) -> str | list[str]:
        """The new text for one prompt or each of a list. See `stream` for the arguments."""
        if isinstance(prompts, str):
            return "".join(piece.text for piece in self.stream(prompts, chat=chat, **options))
        return ["".join(piece.text for piece in self.stream(prompt, chat=chat, **options)) for prompt in prompts]

    def stream(self, prompt: str, *, chat: bool | None = None, **options: Any) -> Iterator[Piece]:
        """The new text as it comes, never split inside a character.

        Args:
            chat: whether the prompt is a user's message for the chat template; by default, if there is a template.
            options: those of `jquant.generate`. `max_new_tokens` defaults to 256, or what the model has room for.
        """
        ids = self.tokenize(prompt, chat=chat)
        if options.get("max_new_tokens") is None and options.get("max_length") is None:
            limit = self.model.spec.decoder and self.model.spec.decoder.max_length
            wanted = max(_DEFAULT_NEW_TOKENS, options.get("min_new_tokens") or 0)
            options["max_new_tokens"] = max(1, min(wanted, limit - len(ids))) if limit else wanted
        # Seeded with the prompt's end, since a token's text can depend on the one before it.
        decoder = DecodeStream(ids[-1:], skip_special_tokens=True)
        for chunk in stream(self.model, np.array([ids]), **options):
            tokens = chunk[0].tolist()
            text = "".join(decoder.step(self.tokenizer.backend_tokenizer, token) or "" for token in tokens)
            yield Piece(text, tokens, time.perf_counter())

    def tokenize(self, prompt: str, *, chat: bool | None = None) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(f"A prompt must be text, not {type(prompt).__name__}.")
        if not prompt:
            raise InputError("The prompt is empty; give it at least one word.")
        has_template = self.tokenizer.chat_template is not None
        if chat and not has_template:
            raise InputError("This model has no chat template.")
        if chat is False or not has_template:
            return self.tokenizer(prompt, verbose=False)["input_ids"]
        messages = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
