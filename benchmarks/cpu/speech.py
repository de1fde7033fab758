"""Transcription with segment timestamps, from samples in memory.

Both systems are told the language, since faster-whisper runs its encoder twice to detect it. Neither falls back to
sampling or feeds earlier text back.
"""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
import soxr

from benchmarks.cpu.contest import Data, Sample, Setting, Work

# Takes samples and the number of beams.
type Transcriber = Callable[[np.ndarray, int], str]
_RATE = 16000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcription(Work):
    needs: tuple[Data, ...] = ("audio",)
    repeats: int = 1
    beams: int = 1

    def measure(self, engine: Transcriber, setting: Setting) -> Sample:
        samples, rate = soundfile.read(setting.audio, dtype="float32", always_2d=True)
        samples = np.tile(soxr.resample(samples.mean(1), rate, _RATE), self.repeats)
        start = time.perf_counter()
        words = engine(samples, self.beams).split()
        seconds = time.perf_counter() - start
        return Sample(figures={"s": seconds}, output=f"{len(words)} words: {' '.join(words[:10])}")


def jquant_transcriber(folder: Path, threads: int) -> Transcriber:
    import jquant

    listen = jquant.pipeline(folder, progress=False)
    return lambda samples, beams: (
        listen.transcribe((samples, _RATE), language="en", num_beams=beams, temperature=0).text
    )


def faster_whisper_transcriber(folder: Path, threads: int) -> Transcriber:
    import faster_whisper

    model = faster_whisper.WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=threads)

    def transcribe(samples: np.ndarray, beams: int) -> str:
        segments, _ = model.transcribe(samples, "en", beam_size=beams, temperature=0, condition_on_previous_text=False)
        return "".join(segment.text for segment in segments)

    return transcribe
