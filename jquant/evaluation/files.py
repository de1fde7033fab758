"""Reads evaluation data from UTF-8 files."""

import os
from pathlib import Path

from jquant.errors import InputError


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, without a byte order mark and with every line ending as a newline."""
    try:
        text = Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL characters, so it is not UTF-8 text; save it as UTF-8.")
    return text


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """Its lines, stripped, without the blank ones at the end. Only newlines divide them, as for sacrebleu."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]
