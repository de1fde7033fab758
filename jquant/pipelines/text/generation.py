"""Continues, answers, translates or summarizes texts."""

import dataclasses
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jinja2
import numpy as np

from jquant.errors import InputError
from jquant.generation import Generated, generate, generate_many, stream
from jquant.generation.buckets import is_accelerator, source_length
from jquant.generation.parsing import STRINGS
from jquant.models.validation import check_length
from jquant.pipelines.base import Pipeline, as_items, check_count, check_text
from jquant.pipelines.batching import power_of_two_within
from jquant.pipelines.text import languages
from jquant.pipelines.text.decoding import TextDecoder
from jquant.pipelines.text.languages import Direction
from jquant.pipelines.text.stopping import StopFilter

# A text, or a conversation as messages with a role and content.
type Prompt = str | Sequence[Mapping[str, Any]]
# A prompt, or a mapping of "prompt" and of options for it alone.
type Item = Prompt | Mapping[str, Any]

_DEFAULT_NEW_TOKENS = 256
# transformers wrote this default into many configs, where it is nobody's choice.
_UNCHOSEN_LENGTH = 20
# Every row of a batch has room for the longest prompt, so long prompts run in fewer rows.
_SLOTS, _ACCELERATOR_SLOTS = 16384, 131072


@dataclasses.dataclass(frozen=True)
class Piece:
    """Some new text, the tokens that came with it, and when they came by `time.perf_counter`."""

    text: str
    tokens: list[int]
    time: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job:
    """A prompt's tokens, its options for `generate`, and the tokens that its text leaves out."""

    ids: list[int]
    options: dict[str, Any]
    hidden: Collection[int]

    @property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        # Without a mask, any token that is also the padding token would be dropped.
        return np.array([self.ids]), np.ones((1, len(self.ids)), bool)


class TextGeneration(Pipeline):
    def __call__(self, prompts: Item | Iterable[Item], **options: Any) -> str | list[str]:
        """The new text for one prompt or each of a list. It ends before the first of any `stop_strings`.

        Args:
            options: those of `jquant.generate`, and these:
                chat: whether a text is a user's message for the chat template; by default, if there is a template.
                source_language: the model's code for the language to translate from.
                target_language: its code for the language to translate into.
        """
        items, single = as_items(prompts, _is_item, "a text or a conversation")
        if not single:
            return [piece.text for piece in self.results(items, **options)]
        job = self._job(items[0], options)
        return self._whole(job, generate(self.model, *job.inputs, **job.options)).text

    def results(self, prompts: Iterable[Item], **options: Any) -> Iterator[Piece]:
        """Each prompt's whole text as one piece, in order, as soon as it and those before it are done."""
        is_one = _is_item(prompts) or isinstance(prompts, Mapping) or not isinstance(prompts, Iterable)
        # From these, each prompt gets a seed of its own.
        randomness, jobs = {name: options.pop(name, None) for name in ("seed", "key")}, []
        for index, item in enumerate([prompts] if is_one else prompts):
            try:
                jobs.append(self._job(item, options))
            except InputError as error:
                raise InputError(f"Prompt {index}: {error}") from error
        slots = _ACCELERATOR_SLOTS if is_accelerator(self.model.backend) else _SLOTS
        rows = min(self.batch_size, power_of_two_within(slots // max((len(job.ids) for job in jobs), default=1)))
        queue = ({"input_ids": job.ids, **job.options} for job in jobs)
        return self._wholes(jobs, generate_many(self.model, queue, batch_size=rows, **randomness))

    def stream(self, prompt: Item, **options: Any) -> Iterator[Piece]:
        """The text of `__call__` as it comes, never split inside a character. Beam search gives it all at the end."""
        job = self._job(prompt, options)
        return _pieces(stream(self.model, *job.inputs, **job.options), self._decoder(job), self._stops(job))

    def tokenize(self, prompt: Prompt, *, chat: bool | None = None) -> list[int]:
        """The ids that the model is given for a plain prompt."""
        return self._tokenize(prompt, chat, Direction())

    def count_tokens(self, prompt: Prompt) -> int:
        """The length of `tokenize(prompt)`, even if that is too long for the model."""
        return len(self._encode(prompt, None, Direction()))

    def _job(self, item: Any, options: Mapping[str, Any]) -> _Job:
        if not _is_item(item):
            raise InputError(f"A prompt must be text or a conversation, not {item!r:.60}.")
        own = item if isinstance(item, Mapping) else {"prompt": item}
        given = {name: value for each in (options, own) for name, value in each.items() if value is not None}
        direction = self._direction(given.pop("source_language", None), given.pop("target_language", None))
        ids = self._tokenize(given.pop("prompt"), given.pop("chat", None), direction)
        given = {"tokenizer": self.tokenizer} | _merged(direction, given)
        if not given.keys() & {"max_new_tokens", "max_length"}:
            given["max_new_tokens"] = self._default_limit(len(ids), given)
        return _Job(ids=ids, options=given, hidden=direction.hidden)

    def _direction(self, source: str | None, target: str | None) -> Direction:
        for code in (source, target):
            if code is not None:
                check_text(code)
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
        ids, stack = self._encode(prompt, chat, direction), self.model.spec.encoder or self.model.spec.decoder
        assert stack is not None
        check_length(stack, len(ids), f"The prompt {prompt!r:.40}")
        return ids

    def _encode(self, prompt: Prompt, chat: bool | None, direction: Direction) -> list[int]:
        if prompt == "":
            raise InputError("The prompt is empty; give it at least one word.")
        has_template = self.tokenizer.chat_template is not None
        for text in jax.tree.leaves(prompt):
            if isinstance(text, str):
                check_text(text)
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
        return ids

    def _setting(self, name: str, options: Mapping[str, Any], default: Any = None) -> Any:
        return options.get(name, self.model.origin.generation_config.get(name, default))

    def _default_limit(self, length: int, options: Mapping[str, Any]) -> int:
        """How many tokens may follow a prompt of this length."""
        spec, most = self.model.spec, _DEFAULT_NEW_TOKENS
        assert spec.decoder is not None
        used = length if spec.encoder is None else 1
        if spec.encoder is not None:
            chosen = self._setting("max_length", options, 0)
            # A translation needs room in proportion to its source.
            most = chosen - used if chosen > _UNCHOSEN_LENGTH else max(most, 2 * source_length(length))
            most = self._setting("max_new_tokens", options, most)
        most = max(most, self._setting("min_new_tokens", options, self._setting("min_length", options, 0) - used))
        return most if spec.decoder.max_length is None else max(1, min(most, spec.decoder.max_length - used))

    def _wholes(self, jobs: list[_Job], results: Iterator[Generated]) -> Iterator[Piece]:
        with self.progress_bar(len(jobs), "texts") as bar:
            for job, result in zip(jobs, results, strict=True):
                bar.update()
                yield self._whole(job, result)

    def _whole(self, job: _Job, result: Generated) -> Piece:
        tokens = np.asarray(result.sequences)[0, len(job.ids) if self.model.encoder is None else 1 :].tolist()
        return Piece(self._stops(job).finish(self._decoder(job).finish(tokens)), tokens, time.perf_counter())

    def _decoder(self, job: _Job) -> TextDecoder:
        return TextDecoder(self.tokenizer, job.ids if self.model.encoder is None else (), job.hidden)

    def _stops(self, job: _Job) -> StopFilter:
        stops = STRINGS("stop_strings", self._setting("stop_strings", job.options, ()))
        if not stops or self.model.encoder is not None:
            return StopFilter(stops)
        last = job.ids[-max(len(stop.encode()) for stop in stops) :]
        return StopFilter(stops, self.tokenizer.decode(last, clean_up_tokenization_spaces=False))


def _is_item(value: Any) -> bool:
    return _is_prompt(value.get("prompt") if isinstance(value, Mapping) else value)


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list | tuple) and value:
        return all(isinstance(message, Mapping) and {"role", "content"} <= message.keys() for message in value)
    return isinstance(value, str)


def _merged(direction: Direction, given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("num_return_sequences", 1) != 1:
        raise InputError("A pipeline gives one text for each prompt; repeat the prompt, or use jquant.generate.")
    if given.get("output_logprobs"):
        raise InputError("A pipeline gives only text; for output_logprobs, use jquant.generate.")
    for name in given.keys() & {"num_beams", "max_length"}:
        check_count(name, given[name])
    for name in given.keys() & {"min_length", "min_new_tokens"}:
        check_count(name, given[name], least=0)
    # Asking for sampling or for beams alone overrides a checkpoint that prefers the other.
    exclusive = (
        {"num_beams": 1} if given.get("do_sample") else {"do_sample": False} if given.get("num_beams", 1) > 1 else {}
    )
    return {**direction.options, **exclusive, **given, "num_return_sequences": 1}


def _pieces(chunks: Iterable[np.ndarray], decoder: TextDecoder, stops: StopFilter) -> Iterator[Piece]:
    now = time.perf_counter()
    for chunk in chunks:
        now, tokens = time.perf_counter(), chunk[0].tolist()
        yield Piece(stops.add(decoder.add(tokens)), tokens, now)
        if stops.has_stopped:
            return
    if rest := stops.finish(decoder.finish()):
        yield Piece(rest, [], now)
