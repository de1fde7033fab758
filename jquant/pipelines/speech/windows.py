"""Transcribes with encoder-decoders that hear a fixed window, moving it on to where the last whole phrase ended."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.generation.buckets import is_accelerator
from jquant.models import Output
from jquant.pipelines.base import check_text
from jquant.pipelines.batching import Batch, filled, power_of_two_within
from jquant.pipelines.speech import alignment
from jquant.pipelines.speech.attempts import TEMPERATURES, Impression, decode_windows, select
from jquant.pipelines.speech.audio import Audio, Cursor
from jquant.pipelines.speech.mel import LogMel
from jquant.pipelines.speech.timestamps import Phrase, TokenRules, parse
from jquant.pipelines.speech.transcript import Segment, Transcript, Word
from jquant.pipelines.speech.transcription import Timestamps, Transcription
from jquant.pipelines.speech.vocabulary import Vocabulary

# These models invent words for silence, so a window that never gets louder than this is not shown to them.
_SILENCE = 1e-4
# What is left after a window is too short for a word if it has fewer frames.
_SHORTEST_REST = 5
_OWN_OPTIONS = ("decoder_start_token_id", "eos_token_id", "logits_processor", "num_return_sequences", "output_logprobs")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Request:
    """`context` stands before the opening tokens of every window."""

    timestamps: Timestamps
    translate: bool
    context: list[int]
    temperatures: Sequence[float]
    options: Mapping[str, Any]


@dataclasses.dataclass(kw_only=True)
class _Recording:
    """`language` is None until speech has been heard."""

    cursor: Cursor
    language: str | None
    segments: list[Segment] = dataclasses.field(default_factory=list)


class WindowTranscription(Transcription):
    def _transcribe(
        self,
        recordings: list[Audio],
        timestamps: Timestamps,
        *,
        language: str | None = None,
        translate: bool | None = None,
        prompt: str | None = None,
        temperature: float | Sequence[float] = TEMPERATURES,
        **options: Any,
    ) -> list[Transcript]:
        language = self._language(language)
        request = self._request(timestamps, translate, prompt, temperature, options)
        states = [_Recording(cursor=Cursor(audio, self.rate), language=language) for audio in recordings]
        # A window's keys and values are large, and on a CPU its encoder gains nothing from company.
        size = power_of_two_within(min(self.batch_size, 16 if is_accelerator(self.model.backend) else 4))
        groups: dict[bool, list[_Recording]] = {True: [], False: []}
        for index in sorted(range(len(states)), key=lambda index: -recordings[index].seconds):
            # Only timestamps tell where the next window should start.
            is_long = recordings[index].seconds * self.rate > self._mel.samples
            groups[timestamps is not None or is_long].append(states[index])
        with self.progress_bar(math.ceil(sum(audio.seconds for audio in recordings)), "s") as bar:
            for timed, waiting in groups.items():
                while active := waiting[:size]:
                    before = sum(state.cursor.position // self.rate for state in active)
                    self._step(active, request, timed=timed)
                    bar.update(sum(state.cursor.position // self.rate for state in active) - before)
                    waiting[:size] = [state for state in active if len(state.cursor.peek(1))]
        return [
            Transcript(segments=tuple(s.segments), language=s.language, duration=s.cursor.position / self.rate)
            for s in states
        ]

    @functools.cached_property
    def _generation(self) -> dict[str, Any]:
        return self.model.origin.generation_config

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        assert self.model.spec.vocabulary is not None
        return Vocabulary.read(self.tokenizer, self._generation, self.model.spec.vocabulary.size)

    @functools.cached_property
    def _mel(self) -> LogMel:
        encoder, settings = self.model.spec.encoder, self.preprocessor
        assert encoder is not None and isinstance(encoder.frontend, specs.Spectrogram)
        # The weights fix the number of bands and the window's length.
        return LogMel(
            bands=encoder.frontend.num_bands,
            columns=2 * encoder.frontend.frames,
            rate=self.rate,
            hop=settings.get("hop_length", 160),
            size=settings.get("n_fft", 400),
        )

    @property
    def _samples_per_frame(self) -> int:
        return 2 * self._mel.hop

    @property
    def _decoder(self) -> specs.StackSpec:
        assert self.model.spec.decoder is not None
        return self.model.spec.decoder

    @property
    def _capacity(self) -> int:
        assert self._decoder.max_length is not None
        return self._decoder.max_length

    @property
    def _forced_tokens(self) -> list[int]:
        """How older checkpoints fix their language and task."""
        return [token for _, token in self._generation.get("forced_decoder_ids") or ()]

    def _language(self, given: str | None) -> str | None:
        known = self._vocabulary.languages
        forced = next((code for code, token in known.items() if token in self._forced_tokens), None)
        language = given or self._generation.get("language") or forced or (None if known else "en")
        return None if language is None else self._vocabulary.language_code(language)

    def _request(
        self,
        timestamps: Timestamps,
        translate: bool | None,
        prompt: str | None,
        temperature: float | Sequence[float],
        options: Mapping[str, Any],
    ) -> _Request:
        vocabulary = self._vocabulary
        if translate and not vocabulary.languages:
            raise InputError("This model knows only English, so it cannot translate; use a multilingual one.")
        if translate is None:
            translate = self._generation.get("task") == "translate" or vocabulary.translate in self._forced_tokens
        if refused := [name for name in _OWN_OPTIONS if name in options]:
            raise InputError(f"Transcription sets {refused[0]} itself, so leave it out.")
        temperatures = np.atleast_1d(temperature).tolist()
        if not temperatures:
            raise InputError("temperature is empty; give at least one, such as 0.")
        context = []
        check_text(prompt or "")
        if prompt and prompt.strip():
            context = [vocabulary.previous, *vocabulary.encode(f" {prompt.strip()}")]
            if len(context) > self._capacity // 2:
                raise InputError(f"The prompt has {len(context)} tokens; shorten it to {self._capacity // 2}.")
        return _Request(
            timestamps=timestamps, translate=translate, context=context, temperatures=temperatures, options=options
        )

    def _step(self, recordings: list[_Recording], request: _Request, *, timed: bool) -> None:
        """Transcribes the next window of each recording, and moves on."""
        size, vocabulary, heard = self._mel.samples, self._vocabulary, []
        for recording in recordings:
            if np.abs(recording.cursor.peek(size)).max(initial=0) > _SILENCE:
                heard.append(recording)
            else:
                recording.cursor.advance(size)
        if not heard:
            return
        features = [self._mel(recording.cursor.peek(size)) for recording in heard]
        encoded = self.model.encode(input_features=np.stack(filled(features)))
        impression = Impression(model=self.model, vocabulary=vocabulary, encoded=encoded)
        languages = [recording.language or impression.language(row) for row, recording in enumerate(heard)]
        openings = [vocabulary.opening(language, translate=request.translate) for language in languages]
        prefixes = [request.context + opening + ([] if timed else [vocabulary.no_timestamps]) for opening in openings]
        rules = TokenRules(
            end=vocabulary.end,
            first_timestamp=vocabulary.first_timestamp,
            timed=timed,
            latest_start=self._generation.get("max_initial_timestamp_index", self._mel.columns),
        )
        # One position is kept for the token that aligning words adds.
        options = {
            "max_new_tokens": self._capacity - len(prefixes[0]) - 1,
            **request.options,
            "logits_processor": [rules],
        }
        decoded = decode_windows(
            self.model, vocabulary, encoded, prefixes, impression.no_speech, request.temperatures, options
        )
        for row, (recording, tokens) in enumerate(zip(heard, decoded, strict=True)):
            cursor = recording.cursor
            frames = math.ceil(len(cursor.peek(size)) / self._samples_per_frame)
            phrases, used = parse(tokens, vocabulary.first_timestamp, frames)
            starts = None
            if phrases and request.timestamps == "word":
                starts = self._align(select(encoded, [row]), openings[row], phrases, used)
            recording.segments += self._segments(cursor, phrases, starts)
            recording.language = languages[row] if phrases else recording.language
            with_rest = (used + _SHORTEST_REST) * self._samples_per_frame
            cursor.advance(with_rest if len(cursor.peek(with_rest)) < with_rest else used * self._samples_per_frame)

    def _align(self, encoded: Output, opening: list[int], phrases: list[Phrase], frames: int) -> np.ndarray:
        """The frame at which each token of the phrases starts, and the one at which the last ends."""
        ids = [*opening, self._vocabulary.no_timestamps, *(token for phrase in phrases for token in phrase.tokens)]
        batch = Batch(indices=[0], width=128 if len(ids) <= 128 else self._capacity)
        heads = alignment.alignment_heads(self._decoder, self._generation.get("alignment_heads"))
        weights = self.model(
            encoder_outputs=encoded,
            decoder_input_ids=batch.pad([ids]),
            decoder_attention_mask=batch.mask([ids]),
            logits_to_keep=1,
            output_cross_attentions=heads,
        ).cross_attentions
        assert weights is not None
        predicting = np.stack([np.asarray(head)[0, len(opening) : len(ids), :frames] for head in weights])
        return alignment.token_frames(predicting, self.config.get("median_filter_width", 7))

    def _segments(self, cursor: Cursor, phrases: list[Phrase], starts: np.ndarray | None) -> Iterator[Segment]:
        available = len(cursor.peek(self._mel.samples))

        def seconds(frame: int) -> float:
            return round((cursor.position + min(int(frame) * self._samples_per_frame, available)) / self.rate, 3)

        for phrase in phrases:
            text, words = self._vocabulary.decode(phrase.tokens), []
            edges = [[phrase.start, phrase.end]]
            if starts is not None:
                words = alignment.split_words(phrase.tokens, self._vocabulary.decode)
                edges = [[starts[word.first], starts[word.stop]] for word in words] or edges
                starts = starts[len(phrase.tokens) :]
                # The path gives a pause to the words beside it, and the timestamp tokens know better.
                edges[0][0] = max(edges[0][0], phrase.start if phrase.start < edges[0][1] else 0)
                edges[-1][1] = min(edges[-1][1], phrase.end) if phrase.end > edges[-1][0] else edges[-1][1]
            if text.strip():
                timed = zip(words, edges, strict=False)
                yield Segment(
                    text=text,
                    start=seconds(edges[0][0]),
                    end=seconds(edges[-1][1]),
                    words=tuple(
                        Word(text=w.text, start=seconds(first), end=seconds(last)) for w, (first, last) in timed
                    ),
                )
