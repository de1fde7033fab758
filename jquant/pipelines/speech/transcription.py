"""What the two kinds of speech model share."""

import abc
from typing import Any, Literal

from jquant.errors import InputError
from jquant.pipelines.base import Pipeline, as_items
from jquant.pipelines.speech.audio import Audio, is_audio, open_audio
from jquant.pipelines.speech.transcript import Transcript

type Timestamps = Literal["segment", "word"] | None


class Transcription(Pipeline, abc.ABC):
    def __call__(self, audio: Any, **options: Any) -> str | list[str]:
        """The text of one recording or each of a list. See `transcribe` for the arguments."""
        if "timestamps" in options:
            raise InputError("Calling the pipeline gives only text; for timestamps, call its `transcribe`.")
        result = self.transcribe(audio, timestamps=None, **options)
        return result.text if isinstance(result, Transcript) else [transcript.text for transcript in result]

    def transcribe(
        self, audio: Any, *, sampling_rate: int | None = None, timestamps: Timestamps = "segment", **options: Any
    ) -> Transcript | list[Transcript]:
        """The transcript of one recording of any length, or of each of a list.

        Args:
            audio: a path, `(samples, rate)`, `{"array": samples, "sampling_rate": rate}`, or an array of samples.
            sampling_rate: that of bare arrays.
            timestamps: "word" also times each word. With None, segments may be as coarse as the model likes.
        """
        if timestamps not in ("segment", "word", None):
            raise InputError(f"timestamps must be 'segment', 'word' or None, not {timestamps!r}.")
        items, single = as_items(audio, is_audio, "an audio file's path or an array of samples")
        given = {name: value for name, value in options.items() if value is not None}
        transcripts = self._transcribe([open_audio(item, sampling_rate) for item in items], timestamps, **given)
        return transcripts[0] if single else transcripts

    @property
    def preprocessor(self) -> dict[str, Any]:
        """The settings of the checkpoint's feature extractor, if it has any."""
        nested = self.read_json("processor_config.json").get("feature_extractor")
        return nested or self.read_json("preprocessor_config.json")

    @property
    def rate(self) -> int:
        return self.preprocessor.get("sampling_rate", 16000)

    @abc.abstractmethod
    def _transcribe(self, recordings: list[Audio], timestamps: Timestamps, **options: Any) -> list[Transcript]: ...
