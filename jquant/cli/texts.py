"""The texts that a command works on: its arguments, a file or standard input."""

import io
import sys
import unicodedata
from pathlib import Path
from typing import Annotated

import typer

Texts = Annotated[list[str] | None, typer.Argument(help="The texts, unless --file holds them.", show_default=False)]
LinesFile = Annotated[Path | None, typer.Option(help="A file with a text on each line, or - for standard input.")]
Encoding = Annotated[str, typer.Option(help="That of the file.")]
BatchSize = Annotated[int, typer.Option(help="The most items that run together.")]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut texts that are too long for the model.")]


def read_verbatim(path: Path, encoding: str) -> str:
    """A whole file, with plain newlines and without a byte order mark."""
    from jquant.errors import InputError

    name = "Standard input" if str(path) == "-" else path
    cure = "name its encoding with --encoding, such as utf-16 or cp1252"
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from error
    except LookupError as error:
        raise InputError(f"There is no encoding {encoding!r}; try utf-8, utf-16 or cp1252.") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} text; {cure}.") from error
    if "\0" in text:
        raise InputError(f"{name} holds NUL characters; if it is text, {cure}.")
    return text.removeprefix("\ufeff")


def read_text(path: Path, encoding: str) -> str:
    """A whole file without the space around it, and with accents composed, as tokenizers know them."""
    return unicodedata.normalize("NFC", read_verbatim(path, encoding)).strip()


def read_lines(path: Path, encoding: str) -> list[str]:
    """Each line as `read_text` would give it, up to the last that is not blank."""
    from jquant.errors import InputError

    if not (text := unicodedata.normalize("NFC", read_verbatim(path, encoding)).rstrip()):
        raise InputError(f"{'Standard input' if str(path) == '-' else path} holds no text.")
    return [line.strip() for line in text.split("\n")]


def given_texts(arguments: list[str] | None, file: Path | None, encoding: str) -> list[str]:
    """The arguments, or else the lines of the file that are not blank."""
    from jquant.errors import InputError

    if (file is None) == (not arguments):
        raise InputError("Give the texts either as arguments or with --file.")
    if file is None:
        return list(arguments or ())
    return [line for line in read_lines(file, encoding) if line]
