"""Pairs the sentences or recordings of `jquant eval` with their references."""

from collections.abc import Sequence
from pathlib import Path

from jquant.cli.texts import read_verbatim
from jquant.errors import InputError

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff")


def _read_lines(path: Path, encoding: str) -> list[str]:
    """Its lines, stripped, without the blank ones at the end. Only newlines divide them, as for sacrebleu."""
    return [line.strip() for line in read_verbatim(path, encoding).rstrip().split("\n")]


def is_audio(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in _AUDIO_SUFFIXES


def read_pairs(sources: Path, references: Path, encoding: str) -> tuple[list[str], list[str]]:
    """Sentences and their translations from two files, line by line. A line may be blank only in both."""
    left, right = _read_lines(sources, encoding), _read_lines(references, encoding)
    if len(left) != len(right):
        raise InputError(f"{sources} has {len(left)} lines but {references} has {len(right)}; they must pair up.")
    for number, (source, reference) in enumerate(zip(left, right, strict=True), 1):
        if bool(source) != bool(reference):
            raise InputError(f"Line {number} is blank only in {references if source else sources}; they must pair up.")
    if not any(left):
        raise InputError(f"{sources} holds no text.")
    return [line for line in left if line], [line for line in right if line]


def read_recordings(paths: Sequence[Path], references: Path | None, encoding: str) -> tuple[list[Path], list[str]]:
    """Audio files, a folder's in the order of their paths, and transcripts: a line of `references`, or a .txt, each."""
    recordings = []
    for path in paths:
        found = sorted(filter(_is_recording, path.rglob("*"))) if path.is_dir() else [path]
        if not found:
            raise InputError(f"The folder {path} holds no audio files. For a text, name the file itself.")
        recordings += found
    if references is not None:
        return recordings, _read_lines(references, encoding)
    for path in recordings:
        if not path.exists():
            raise InputError(f"There is no audio file {path}.")
        if not path.with_suffix(".txt").exists():
            raise InputError(f"{path} has no transcript; write it to {path.with_suffix('.txt')} or give references.")
    return recordings, [read_verbatim(path.with_suffix(".txt"), encoding) for path in recordings]


def _is_recording(path: Path) -> bool:
    # macOS leaves a hidden file of the same ending beside each one on foreign disks.
    return path.suffix.lower() in _AUDIO_SUFFIXES and not path.name.startswith(".")
