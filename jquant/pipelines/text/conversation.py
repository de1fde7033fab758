"""A chat that remembers its turns, and computes each of them once."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jquant.errors import InputError
from jquant.generation import PromptCache
from jquant.generation.request import random_key
from jquant.generation.sampling import nth_seed
from jquant.pipelines.base import check_count, check_text
from jquant.pipelines.text.generation import Piece, TextGeneration

_DEFAULT_NEW_TOKENS = 1024


class Conversation:
    """When the context is nearly full, the oldest turns are forgotten. The system prompt stays.

    Attributes:
        messages: the system prompt and the turns that are remembered.
        forgotten: how many turns, of a message and its answer each, have been dropped.
        answer_limit: the most tokens that the latest answer was allowed.
        cache: the keys and values that are kept between turns.
    """

    def __init__(
        self,
        pipeline: TextGeneration,
        system: str | None = None,
        *,
        context: int | None = None,
        max_new_tokens: int | None = None,
        **options: Any,
    ) -> None:
        """Args:
        context: the most tokens of the conversation with its answer; by default, what the model was trained for.
        options: those of a call of the pipeline, for every answer. Each gets a seed of its own from `seed` or `key`.
        """
        if not isinstance(pipeline, TextGeneration) or pipeline.model.encoder is not None:
            raise InputError("A chat needs a decoder-only model that generates text, such as an -Instruct checkpoint.")
        if pipeline.tokenizer.chat_template is None:
            raise InputError("This model has no chat template; use its -Instruct version, or let it continue a text.")
        if "max_length" in options:
            raise InputError("A conversation takes `context` and `max_new_tokens` in place of max_length.")
        if "prompt_cache" in options:
            raise InputError("A conversation keeps its own `cache`, so leave prompt_cache out.")
        seed, key = options.pop("seed", None), options.pop("key", None)
        self._key = None if seed is None and key is None else random_key(seed, key, is_shared=False)
        self._most = _DEFAULT_NEW_TOKENS if max_new_tokens is None else max_new_tokens
        check_count("max_new_tokens", self._most)
        if system is not None:
            check_text(system)
        self._pipeline, self._options, self.context = pipeline, options, _context(pipeline, context)
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.forgotten, self.answer_limit, self.cache = 0, self._most, PromptCache()

    def __call__(self, message: str) -> str:
        return "".join(piece.text for piece in self.stream(message))

    def stream(self, message: str) -> Iterator[Piece]:
        """The answer as it comes. If it is interrupted, what was yielded so far stands as the answer."""
        check_text(message)
        if not message.strip():
            raise InputError("The message is empty; give it at least one word.")
        messages, dropped, limit = self._fitted([*self.messages, {"role": "user", "content": message}])
        # With one seed, every answer would favour the same tokens at the same steps.
        turn = np.uint32(self.forgotten + len(self.messages) // 2)
        seed = None if self._key is None else int(nth_seed(self._key, turn))
        options = self._options | {"max_new_tokens": limit, "prompt_cache": self.cache, "seed": seed}
        pieces = self._pipeline.stream(messages, **options)

        def remembered() -> Iterator[Piece]:
            answer = {"role": "assistant", "content": ""}
            for index, piece in enumerate(pieces):
                # A turn that fails or is stopped before its answer begins leaves no trace.
                if index == 0:
                    self.messages, self.answer_limit = [*messages, answer], limit
                    self.forgotten += dropped
                answer["content"] += piece.text
                yield piece

        return remembered()

    def _fitted(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], int, int]:
        """The messages that fit, how many turns that drops, and the limit for the answer."""
        length, dropped = self._pipeline.count_tokens(messages), 0
        if self.context is None:
            return messages, dropped, self._most
        first = int(messages[0]["role"] == "system")
        if length + min(self._most, max(self.context // 4, 1)) > self.context:
            # All that remains must be computed again, so enough goes for several more turns to fit.
            while length > self.context // 2 and len(messages) > first + 2:
                messages, dropped = messages[:first] + messages[first + 2 :], dropped + 1
                length = self._pipeline.count_tokens(messages)
        if length >= self.context:
            raise InputError(
                f"The message takes {length} tokens with its template, which leaves no room for an answer in a "
                f"context of {self.context}; shorten it."
            )
        return messages, dropped, min(self._most, self.context - length)


def _context(pipeline: TextGeneration, asked: int | None) -> int | None:
    assert pipeline.model.spec.decoder is not None
    table = pipeline.model.spec.decoder.max_length
    if asked is None:
        config: Mapping[str, Any] = pipeline.config.get("text_config") or pipeline.config
        return table or config.get("max_position_embeddings")
    check_count("context", asked)
    if table is not None and asked > table:
        raise InputError(f"A context of {asked} tokens is past the model's position table; choose {table} or fewer.")
    return asked
