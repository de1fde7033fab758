"""Continues, answers, translates or summarizes texts."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jinja2
import numpy as np

from jquant.errors import InputError
from jquant.generation import generate, stream
from jquant.generation.buckets import source_length
from jquant.models.validation import check_length
from jquant.pipelines.base import Pipeline, as_items, check_count, check_text
from jquant.pipelines.batching import batches
from jquant.pipelines.text import languages
from jquant.pipelines.text.decoding import TextDecoder
from jquant.pipelines.text.languages import Direction

# A text, or a conversation as messages with a role and content.
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_DEFAULT_NEW_TOKENS = 256
# transformers wrote this default into many configs, where it is nobody's choice.
_UNCHOSEN_LENGTH = 20


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some new text, the tokens that came with it, and when they came by `time.perf_counter`."""

    text: str
    tokens: list[int]
    time: float


class TextGeneration(Pipeline):
    def __call__(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        chat: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Any,
    ) -> str | list[str]:
        """The new text for one prompt or each of a list.

        Args:
            chat: whether a text is a user's message for the chat template; by default, if there is a template.
            source_language: the model's code for the language to translate from.
            target_language: its code for the language to translate into.
            options: those of `jquant.generate`.
        """
        items, single = as_items(prompts, _is_prompt, "a text or a conversation")
        direction = self._direction(source_language, target_language)
        options = _merged(direction, options)
        # Prompts share a batch only if each would get the same limits alone.
        groups: dict[tuple[tuple[str, int], ...], dict[int, list[int]]] = defaultdict(dict)
        for index, item in enumerate(items):
            ids = self._tokenize(item, chat, direction)
            groups[tuple(self._limits(len(ids), options).items())][index] = ids
        texts = [""] * len(items)
        with self.progress_bar(len(items), "texts") as bar:
            for limits, group in groups.items():
                indices, rows = list(group), list(group.values())
                for row, tokens in self._generate(rows, options | dict(limits)):
                    texts[indices[row]] = self._decoder(rows[row], direction).finish(tokens)
                    bar.update()
        return texts[0] if single else texts

    def stream(
        self,
        prompt: Prompt,
        *,
        chat: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        **options: Any,
    ) -> Iterator[Piece]:
        """The text of `__call__` as it comes, never split inside a character. Beam search gives it all at the end."""
        if not _is_prompt(prompt):
            raise InputError(f"A prompt must be text or a conversation, not {prompt!r:.60}.")
        direction = self._direction(source_language, target_language)
        ids = self._tokenize(prompt, chat, direction)
        options = _merged(direction, options)
        options |= self._limits(len(ids), options)
        # Without a mask, any token that is also the padding token would be dropped.
        chunks = stream(self.model, np.array([ids]), np.ones((1, len(ids)), bool), **options)
        return _pieces(chunks, self._decoder(ids, direction))

    def tokenize(self, prompt: Prompt, *, chat: bool | None = None) -> list[int]:
        """The ids that the model is given for a plain prompt."""
        return self._tokenize(prompt, chat, Direction())

    def _direction(self, source: str | None, target: str | None) -> Direction:
        presets = self.config.get("task_specific_params") or {}
        has_languages = source is not None or target is not None
        if has_languages and self.model.encoder is None:
            raise InputError("This model takes no languages; ask for the translation in the prompt.")
        if self.task == "summarization" and not languages.needs_languages(self.tokenizer):
            if has_languages:
                raise InputError("This model takes no languages for a summary, so leave them out.")
            return languages.preset(presets.get("summarization", {}))
        if self.task != "text-generation" or has_languages:
            return languages.translation(self.tokenizer, presets, self.model.origin.generation_config, source, target)
        return Direction()

    def _tokenize(self, prompt: Prompt, chat: bool | None, direction: Direction) -> list[int]:
        if prompt == "":
            raise InputError("The prompt is empty; give it at least one word.")
        has_template = self.tokenizer.chat_template is not None
        if isinstance(prompt, str):
            check_text(prompt)
        if isinstance(prompt, str) and not (has_template if chat is None else chat):
            ids = direction.tokenize(self.tokenizer, prompt)
        elif has_template:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            try:
                encoded = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
            except (jinja2.TemplateError, TypeError) as error:
                raise InputError(f"The model's chat template refuses this conversation: {error}") from error
            ids = encoded["input_ids"]
        else:
            raise InputError("This model has no chat template.")
        if not ids:
            raise InputError(f"The prompt {prompt!r:.60} has no tokens; give it at least one word.")
        stack = self.model.spec.encoder or self.model.spec.decoder
        assert stack is not None
        check_length(stack, len(ids), f"The prompt {prompt!r:.40}")
        return ids

    def _setting(self, name: str, options: Mapping[str, Any], default: Any = None) -> Any:
        return options.get(name, self.model.origin.generation_config.get(name, default))

    def _limits(self, length: int, options: Mapping[str, Any]) -> dict[str, int]:
        """How many tokens follow a prompt of this length, in options that do not depend on a batch's padding."""
        spec, limits = self.model.spec, {}
        assert spec.decoder is not None
        used = length if spec.encoder is None else 1
        fewest = self._setting("min_new_tokens", options)
        if fewest is None and (min_length := self._setting("min_length", options)):
            fewest = limits["min_new_tokens"] = max(min_length - used, 0)
        if "max_new_tokens" in options:
            return limits
        if "max_length" in options:
            if options["max_length"] <= used:
                raise InputError(f"max_length is {options['max_length']}, and {used} are taken; pass max_new_tokens.")
            return limits | {"max_new_tokens": options["max_length"] - used}
        most = _DEFAULT_NEW_TOKENS
        if spec.encoder is not None:
            chosen = self._setting("max_length", options, 0)
            # A translation needs room in proportion to its source.
            most = chosen - used if chosen > _UNCHOSEN_LENGTH else max(most, 2 * source_length(length))
            most = self._setting("max_new_tokens", options, most)
        most = max(most, fewest or 0)
        room = most if spec.decoder.max_length is None else spec.decoder.max_length - used
        return limits | {"max_new_tokens": max(1, min(most, room))}

    def _generate(self, prompts: list[list[int]], options: Mapping[str, Any]) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index, and its new tokens up to and including the end token."""
        ends = self._setting("eos_token_id", options, ())
        rows = self.batch_size // max(self._setting("num_beams", options, 1), 1)
        for batch in batches([len(ids) for ids in prompts], rows, self.model.backend):
            sequences = generate(self.model, batch.pad(prompts), batch.mask(prompts), **options).sequences
            new = np.asarray(sequences)[:, batch.width if self.model.encoder is None else 1 :]
            for index, tokens in zip(batch.indices, new, strict=False):
                stops = np.flatnonzero(np.isin(tokens, ends))
                yield index, tokens[: stops[0] + 1 if stops.size else None].tolist()

    def _decoder(self, prompt: list[int], direction: Direction) -> TextDecoder:
        return TextDecoder(self.tokenizer, prompt if self.model.encoder is None else (), direction.hidden)


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in value)
    return isinstance(value, str)


def _merged(direction: Direction, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("num_return_sequences", 1) != 1:
        raise InputError("A pipeline gives one text for each prompt; repeat the prompt, or use jquant.generate.")
    for name in given.keys() & {"num_beams", "max_length"}:
        check_count(name, given[name])
    for name in given.keys() & {"min_length", "min_new_tokens"}:
        check_count(name, given[name], least=0)
    # Beam search does not sample, so asking for one overrides a checkpoint that prefers the other.
    exclusive = (
        {"num_beams": 1} if given.get("do_sample") else {"do_sample": False} if given.get("num_beams", 1) > 1 else {}
    )
    return {**direction.options, **exclusive, **given, "num_return_sequences": 1}


def _pieces(chunks: Iterable[np.ndarray], decoder: TextDecoder) -> Iterator[Piece]:
    now = time.perf_counter()
    for chunk in chunks:
        now, tokens = time.perf_counter(), chunk[0].tolist()
        yield Piece(decoder.add(tokens), tokens, now)
    if rest := decoder.finish():
        yield Piece(rest, [], now)
