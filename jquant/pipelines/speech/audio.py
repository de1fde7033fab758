"""Reads audio as mono float32 at a model's rate, a block at a time, so that its length costs no memory."""

import dataclasses
import io
import numbers
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from jquant.errors import InputError

_BLOCK_SECONDS = 4
# The size of the ID3v1 tag that may close an MP3.
_TAG_BYTES = 128


class _ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """soundfile seeks after every read if it can, which makes the MP3 decoder lose bits that frames share."""
        return False


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Audio:
    """A file, or an array `[samples, channels]`. A file's `seconds` are what its header claims."""

    source: Path | np.ndarray
    rate: int
    seconds: float

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        resampler = soxr.ResampleStream(self.rate, rate, 1)
        for block in self._raw_blocks():
            if not np.isfinite(block).all():
                raise InputError("The audio holds samples that are NaN or infinite.")
            mono = block.mean(1, dtype=np.float32)
            yield mono if rate == self.rate else resampler.resample_chunk(mono)
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _raw_blocks(self) -> Iterator[np.ndarray]:
        size = _BLOCK_SECONDS * self.rate
        if isinstance(self.source, np.ndarray):
            yield from (_to_float(self.source[start : start + size]) for start in range(0, len(self.source), size))
            return
        with _open_bytes(self.source) as stream:
            file: soundfile.SoundFile | None = _open_sound(stream)
            while file is not None:
                with file:
                    if file.samplerate != self.rate:
                        raise InputError(f"{self.source} joins parts of different sampling rates; convert it to one.")
                    yield from _read_blocks(file, size, self.source)
                    may_go_on = file.format == "MP3" and file.frames > 0
                file = _remaining_frames(stream) if may_go_on else None


class Cursor:
    """Moves forward through audio, and keeps only what lies ahead of `position`."""

    def __init__(self, audio: Audio, rate: int) -> None:
        self.position = 0
        self._blocks = audio.blocks(rate)
        self._ahead = np.zeros(0, np.float32)

    def peek(self, count: int) -> np.ndarray:
        """The next `count` samples, or as many as are left."""
        while len(self._ahead) < count and (block := next(self._blocks, None)) is not None:
            self._ahead = np.concatenate([self._ahead, block])
        return self._ahead[:count]

    def advance(self, count: int) -> None:
        count = len(self.peek(count))
        self._ahead, self.position = self._ahead[count:].copy(), self.position + count


def is_audio(value: Any) -> bool:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], numbers.Real):
        return True
    is_array = hasattr(value, "__array__") and np.asarray(value).dtype.kind not in "OUS"
    return is_array or isinstance(value, str | os.PathLike | Mapping)


def open_audio(value: Any, rate: int | None = None) -> Audio:
    """From a path, `(samples, rate)`, `{"array": samples, "sampling_rate": rate}`, or samples at `rate`."""
    if isinstance(value, str | os.PathLike):
        path = Path(value).expanduser()
        with _open_bytes(path) as stream, _open_sound(stream) as file:
            if not file.frames:
                raise InputError(f"{path} holds no samples.")
            return Audio(source=path, rate=file.samplerate, seconds=file.frames / file.samplerate)
    if isinstance(value, Mapping):
        value, rate = value.get("array", value.get("raw")), value.get("sampling_rate", rate)
    elif isinstance(value, tuple):
        value, rate = value
    if not isinstance(rate, numbers.Real) or not 1000 <= rate < 2**31 or rate % 1:
        raise InputError(f"Samples need their sampling_rate in hertz, such as 16000, and it is {rate!r}.")
    samples = np.asarray(value)
    if samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2) or not samples.size:
        raise InputError(f"Audio must be numbers, [samples] or with channels, not {samples.dtype} {samples.shape}.")
    if samples.dtype.kind != "f" and samples.dtype.itemsize > 4:
        raise InputError(f"{samples.dtype} samples have no known full scale; give int16, int32 or floats within 1.")
    # Libraries differ on which axis is the channels, but it is the shorter.
    samples = samples[:, None] if samples.ndim == 1 else samples.T if len(samples) < samples.shape[1] else samples
    return Audio(source=samples, rate=int(rate), seconds=len(samples) / int(rate))


def _open_bytes(path: Path) -> io.FileIO:
    if not path.is_file():
        raise InputError(f"There is no audio file {path}.")
    try:
        return io.FileIO(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def _open_sound(stream: io.FileIO) -> soundfile.SoundFile:
    """The audio that begins at the stream's position, which reading it moves."""
    try:
        return _ForwardFile(os.dup(stream.fileno()))
    except soundfile.LibsndfileError as error:
        raise InputError(f"{stream.name} cannot be read as audio; convert it to WAV, FLAC, MP3 or Ogg.") from error


def _read_blocks(file: soundfile.SoundFile, size: int, path: Path) -> Iterator[np.ndarray]:
    left = file.frames
    try:
        # Asking for more than is left would decode what follows and throw it away.
        while left and len(block := file.read(min(size, left), dtype="float32", always_2d=True)):
            left -= len(block)
            yield block
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} is damaged ({error.error_string}); get a whole copy.") from error


def _remaining_frames(stream: io.FileIO) -> soundfile.SoundFile | None:
    """libsndfile stops at an MP3's stated or guessed length, but joined files and those without a header go on."""
    ahead = stream.read(_TAG_BYTES + 3)
    skipped = _TAG_BYTES if ahead.startswith(b"TAG") else 0
    if len(ahead) < _TAG_BYTES + 3 or not ahead[skipped:].startswith((b"\xff", b"ID3")):
        return None
    stream.seek(skipped - len(ahead), os.SEEK_CUR)
    try:
        return _open_sound(stream)
    except InputError:
        # A lone last frame, or a closing tag.
        return None


def _to_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    scaled = samples.astype(np.float32) / 2 ** (8 * samples.dtype.itemsize - 1)
    return scaled - 1 if samples.dtype.kind == "u" else scaled
