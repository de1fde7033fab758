"""Transcribes with models that label every frame, in overlapping chunks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jquant import specs
from jquant.checkpoints.configs import import_transformers
from jquant.errors import InputError
from jquant.pipelines.base import check_finite
from jquant.pipelines.batching import batches
from jquant.pipelines.speech.audio import Audio, Cursor
from jquant.pipelines.speech.transcript import Segment, Transcript, Word
from jquant.pipelines.speech.transcription import Timestamps, Transcription

# In the encoder's frames, which usually last 20 ms.
_CHUNK = 1024
_OVERLAP = 256
# Shorter chunks are padded to this, so that short clips share a program.
_SHORTEST_BUCKET = 256
_FILTER_BANK_HOP = 160
_PAUSE_SECONDS = 0.6
_SEGMENT_SECONDS = 7.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Chunk:
    """The model's input for the samples from `start` to `stop` of a recording."""

    recording: int
    start: int
    stop: int
    values: np.ndarray


class FrameTranscription(Transcription):
    def _transcribe(self, recordings: list[Audio], timestamps: Timestamps, **options: Any) -> list[Transcript]:
        if options:
            raise InputError(f"This model only writes down what it hears, and has no option {', '.join(options)}.")
        order = sorted(range(len(recordings)), key=lambda index: -recordings[index].seconds)
        chunks = (chunk for index in order for chunk in self._chunks(index, recordings[index]))
        labels: list[list[int]] = [[] for _ in recordings]
        samples = [0] * len(recordings)
        with self.progress_bar(math.ceil(sum(audio.seconds for audio in recordings)), "s") as bar:
            for group in itertools.batched(chunks, self.batch_size):
                for chunk, new in zip(group, self._label(group), strict=True):
                    splice(labels[chunk.recording], new, chunk.start // self._samples_per_label)
                    bar.update((chunk.stop - samples[chunk.recording]) // self.rate)
                    samples[chunk.recording] = chunk.stop
        return [
            Transcript(
                segments=_segments(self._words(row, count / self.rate), keep_words=timestamps == "word"),
                language=None,
                duration=count / self.rate,
            )
            for row, count in zip(labels, samples, strict=True)
        ]

    @property
    def _encoder(self) -> specs.StackSpec:
        assert self.model.spec.encoder is not None
        return self.model.spec.encoder

    @functools.cached_property
    def _extractor(self) -> Any:
        transformers, frontend = import_transformers(), self._encoder.frontend
        if isinstance(frontend, specs.Features):
            bands = frontend.width // self.preprocessor.get("stride", 2)
            return transformers.SeamlessM4TFeatureExtractor(**{"num_mel_bins": bands} | self.preprocessor)
        return transformers.Wav2Vec2FeatureExtractor(**self.preprocessor)

    @property
    def _samples_per_frame(self) -> int:
        frontend = self._encoder.frontend
        if isinstance(frontend, specs.Waveform):
            return math.prod(layer.stride for layer in frontend.layers)
        return _FILTER_BANK_HOP * self._extractor.stride

    @property
    def _samples_per_label(self) -> int:
        shorter = self._encoder.downsampler
        return self._samples_per_frame * (1 if shorter is None else shorter.stride**shorter.num_blocks)

    def _chunks(self, recording: int, audio: Audio) -> Iterator[_Chunk]:
        cursor, size = Cursor(audio, self.rate), _CHUNK * self._samples_per_frame
        step = (_CHUNK - _OVERLAP) * self._samples_per_frame // self._samples_per_label * self._samples_per_label
        while True:
            samples = cursor.peek(size)
            # The first convolutions need a few frames' worth.
            padded = np.pad(samples, (0, max(8 * self._samples_per_frame - len(samples), 0)))
            inputs = self._extractor(padded, sampling_rate=self.rate, return_attention_mask=True, return_tensors="np")
            values = inputs[self._extractor.model_input_names[0]][0, : inputs["attention_mask"].sum()]
            yield _Chunk(recording=recording, start=cursor.position, stop=cursor.position + len(samples), values=values)
            if len(cursor.peek(size + 1)) <= size:
                return
            cursor.advance(step)

    def _label(self, chunks: Sequence[_Chunk]) -> list[np.ndarray]:
        """The likeliest label of each frame of each chunk."""
        values, labels = [chunk.values for chunk in chunks], {}
        name, unit = ("input_values", self._samples_per_frame) if values[0].ndim == 1 else ("input_features", 1)
        lengths = [max(len(row), _SHORTEST_BUCKET * unit) for row in values]
        for batch in batches(lengths, self.batch_size, self.model.backend, unit=unit):
            inputs: dict[str, Any] = {name: batch.pad(values)}
            output = self.model(attention_mask=batch.mask(values), **inputs)
            logits, masks = np.asarray(output.logits), np.asarray(output.attention_mask)
            for row, index in enumerate(batch.indices):
                labels[index] = check_finite(logits[row, masks[row]]).argmax(-1)
        return [labels[index] for index in range(len(chunks))]

    def _words(self, labels: list[int], duration: float) -> list[Word]:
        """Repeats of a label count once, and the blank, which is the padding token, parts true doubles."""
        tokenizer, seconds = self.tokenizer, self._samples_per_label / self.rate
        names = {label: tokenizer.convert_ids_to_tokens(label) for label in set(labels)}
        silent = {tokenizer.pad_token, tokenizer.bos_token, tokenizer.eos_token}
        spaces = {" ", getattr(tokenizer, "word_delimiter_token", None)}
        words: list[Word] = []
        frame, is_open = 0, False
        for label, run in itertools.groupby(labels):
            start, frame = frame, frame + len(list(run))
            if names[label] in spaces:
                is_open = False
            elif names[label] not in silent:
                text = names[label].lower() if getattr(tokenizer, "do_lower_case", False) else names[label]
                begin, end = (round(min(edge * seconds, duration), 3) for edge in (start, frame))
                word = words.pop() if is_open else Word(text="", start=begin, end=end)
                words.append(Word(text=word.text + text, start=word.start, end=end))
                is_open = True
        return words


def splice(labels: list[int], new: np.ndarray, start: int) -> None:
    """Continues `labels` with those of a chunk that begins at the frame `start`.

    Two chunks can put a letter a frame apart, and a seam there would double or drop it. So the seam is where they
    agree, as near the middle of the overlap as that allows.
    """
    old = np.array(labels[start : start + len(new)])
    seam = 0
    if len(old):
        disagreements = np.convolve(old != new[: len(old)], np.ones(5), "full")[2:-2]
        seam = int(np.argmin(disagreements * len(old) + 4 * abs(np.arange(len(old)) - len(old) / 2)))
    labels[start + seam :] = new[seam:].tolist()


def _segments(words: list[Word], *, keep_words: bool) -> tuple[Segment, ...]:
    """Lines for subtitles, broken at pauses and before they last too long."""
    lines: list[list[Word]] = []
    for word in words:
        if (
            not lines
            or word.start - lines[-1][-1].end >= _PAUSE_SECONDS
            or word.end - lines[-1][0].start > _SEGMENT_SECONDS
        ):
            lines.append([])
        lines[-1].append(word)
    return tuple(
        Segment(
            text="".join(f" {word.text}" for word in line),
            start=line[0].start,
            end=line[-1].end,
            words=tuple(line) if keep_words else (),
        )
        for line in lines
    )
