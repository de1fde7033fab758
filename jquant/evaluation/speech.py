"""Recordings and their transcripts, scored with jiwer."""

import dataclasses
import importlib
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jquant import specs
from jquant.checkpoints.configs import import_transformers
from jquant.errors import InputError
from jquant.evaluation import batches
from jquant.evaluation.batches import NO_TARGET, Batch
from jquant.evaluation.extras import require
from jquant.models import Transformer
from jquant.pipelines import pipeline
from jquant.pipelines.speech.audio import Cursor, open_audio
from jquant.pipelines.speech.mel import LogMel
from jquant.pipelines.speech.vocabulary import Vocabulary

_FORCED_RECORDINGS = 16
# How much of a recording a model without a fixed window is compared on.
_FORCED_SECONDS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speech:
    """The word error rate covers all recordings. The other figures are from the beginnings of the first 16.

    A decoder is teacher-forced with the float model's own transcript, since references are seldom cased and punctuated
    as it writes, and do not say which words fall in a window.

    Attributes:
        recordings: paths, or `(samples, rate)` pairs.
        language: the spoken one. By default the model detects it, and the texts are normalized as English.
    """

    recordings: Sequence[Any]
    transcripts: Sequence[str]
    language: str | None = None

    def __post_init__(self) -> None:
        require("jiwer", "The word error rate")
        if len(self.recordings) != len(self.transcripts):
            raise InputError(
                f"There are {len(self.recordings)} recordings but {len(self.transcripts)} transcripts; "
                "give one for each."
            )
        if not any(character.isalnum() for text in self.transcripts for character in text):
            raise InputError("The transcripts hold no words, so there is no error rate.")
        for recording in self.recordings:
            open_audio(recording)

    def scores(self, model: Transformer) -> dict[str, float]:
        transcribe = _pipeline(model)
        texts = transcribe(list(self.recordings), **self._options(model))
        return {"wer": word_error_rate(self.transcripts, texts, self.language)}

    def batch(self, model: Transformer) -> Batch:
        transcribe = _pipeline(model)
        assert model.spec.encoder is not None
        frontend = model.spec.encoder.frontend
        if isinstance(frontend, specs.Spectrogram):
            return self._windows(transcribe, frontend)
        return self._frames(transcribe, frontend)

    def _options(self, model: Transformer) -> dict[str, Any]:
        # Trying again at a higher temperature would make the result a matter of chance.
        return {} if model.decoder is None else {"language": self.language, "temperature": 0.0}

    def _clips(self, rate: int, samples: int) -> list[np.ndarray]:
        return [Cursor(open_audio(item), rate).peek(samples) for item in self.recordings[:_FORCED_RECORDINGS]]

    def _windows(self, transcribe: Any, frontend: specs.Spectrogram) -> Batch:
        model, rate, settings = transcribe.model, transcribe.rate, transcribe.preprocessor
        hop, size = settings.get("hop_length", 160), settings.get("n_fft", 400)
        mel = LogMel(bands=frontend.num_bands, columns=2 * frontend.frames, rate=rate, hop=hop, size=size)
        vocabulary = Vocabulary.read(transcribe.tokenizer, model.origin.generation_config, model.spec.vocabulary.size)
        clips = self._clips(rate, mel.samples)
        heard = transcribe.transcribe([(clip, rate) for clip in clips], timestamps=None, **self._options(model))
        features, prompts, targets = [], [], []
        for clip, transcript in zip(clips, heard, strict=True):
            if transcript.text:
                features.append(mel(clip))
                prompts.append([*vocabulary.opening(transcript.language, translate=False), vocabulary.no_timestamps])
                tokens = [*vocabulary.encode(f" {transcript.text}"), vocabulary.end]
                targets.append(tokens[: model.spec.decoder.max_length - len(prompts[-1])])
        if not features:
            raise InputError("The model hears no words at the start of the first recordings; put others first.")
        return batches.answers({"input_features": np.stack(features)}, prompts, targets)

    def _frames(self, transcribe: Any, frontend: specs.Frontend) -> Batch:
        transformers, rate = import_transformers(), transcribe.rate
        is_raw = isinstance(frontend, specs.Waveform)
        kind = transformers.Wav2Vec2FeatureExtractor if is_raw else transformers.SeamlessM4TFeatureExtractor
        clips = self._clips(rate, _FORCED_SECONDS * rate)
        inputs = dict(
            kind(**transcribe.preprocessor)(
                clips, sampling_rate=rate, padding=True, return_attention_mask=True, return_tensors="np"
            )
        )
        rows = ({name: values[row : row + 1] for name, values in inputs.items()} for row in range(len(clips)))
        frames = np.concatenate([transcribe.model(**row).attention_mask for row in rows])
        return Batch(inputs=inputs, compared=frames, targets=np.full(frames.shape, NO_TARGET))


def word_error_rate(references: Sequence[str], texts: Sequence[str], language: str | None = None) -> float:
    """In percent of all the references' words, after both sides are normalized."""
    jiwer, normalize = require("jiwer", "The word error rate"), _normalizer(language)

    def words(side: Sequence[str]) -> list[str]:
        # Typeset apostrophes would split words in two.
        plain = (unicodedata.normalize("NFKC", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'") for text in side)
        return [" ".join(normalize(text).split()) for text in plain]

    return 100 * jiwer.wer(words(references), words(texts))


def _normalizer(language: str | None) -> Callable[[str], str]:
    if (language or "en").lower() in ("en", "english"):
        # Whisper's, which also reconciles "1813" with "eighteen thirteen".
        return importlib.import_module("transformers.models.whisper.english_normalizer").EnglishTextNormalizer({})
    jiwer = require("jiwer", "The word error rate")
    return jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])


def _pipeline(model: Transformer) -> Any:
    return pipeline(model, "automatic-speech-recognition")
