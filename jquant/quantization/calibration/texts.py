"""Reads calibration text from a file and cuts it into windows of token ids."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jquant.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Of a long file only the start is tokenized: this much for each token at first, and more if that is too little.
_CHARACTERS_PER_TOKEN = 8


def read_calibration(
    path: str | os.PathLike[str],
    encode: Callable[[str], Sequence[int]],
    *,
    samples: int = 64,
    length: int = 512,
    encoding: str = "utf-8",
) -> np.ndarray:
    """The first windows `[samples, length]` of a file; fewer, or one shorter one, if the file has no more.

    The file is plain text or, if its name ends in .jsonl, .ndjson or .json, JSON Lines. Each line is then a string, an
    object with a "text", or one with chat "messages". Every window gets the special tokens that `encode` adds.
    """
    if samples < 1 or length < 1:
        raise InputError(f"Calibration needs at least one sample of one token, not {samples} of {length}.")
    path = Path(path)
    text = _read(path, encoding)
    if path.suffix.lower() in _JSON_SUFFIXES:
        lines = enumerate(text.split("\n"), 1)
        text = "\n\n".join(_record(line, f"Line {number} of {path}") for number, line in lines if line.strip())
    if not text.strip():
        raise InputError(f"{path} holds no text to calibrate on.")
    end = _CHARACTERS_PER_TOKEN * samples * length
    while len(ids := encode(text[:end])) <= samples * length and end < len(text):
        end *= 2
    # What an empty text gives are the special tokens, and those that the text also starts with come before it.
    special = np.asarray(encode(""), np.int32)
    before = int(np.cumprod(special == ids[: len(special)]).sum())
    body = np.asarray(ids[before : len(ids) - len(special) + before], np.int32)
    length = min(length - len(special), len(body))
    if length < 1:
        raise InputError(f"The text of {path} gives no tokens that fit between the tokenizer's special ones.")
    windows = body[: min(samples, len(body) // length) * length].reshape(-1, length)
    around = np.tile(special, (len(windows), 1))
    return np.hstack([around[:, :before], windows, around[:, before:]])


def _read(path: Path, encoding: str) -> str:
    cure = f"{path} is not {encoding} text; save it as UTF-8, or name its encoding."
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        raise InputError(f"The calibration file {path} cannot be read: {error}.") from error
    except UnicodeError as error:
        raise InputError(cure) from error
    if "\0" in text:
        raise InputError(cure)
    return text.removeprefix("\ufeff")


def _record(line: str, where: str) -> str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}); put one whole record on each line.") from error
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": [*messages]} if all(
            isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages
        ):
            return "\n".join(message["content"] for message in messages)
    raise InputError(f'{where} must be a string, or have a "text" string or "messages" with "content" strings.')
