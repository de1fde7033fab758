import enum
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision


class Format(enum.StrEnum):
    TEXT = "text"
    SRT = "srt"
    VTT = "vtt"
    JSON = "json"


def transcribe(
    model: Model,
    files: Annotated[list[Path], typer.Argument(help="WAV, FLAC, MP3 or Ogg. Each gives a line of text or JSON.")],
    quantize: Quantize = None,
    output_format: Annotated[Format | None, typer.Option("--format", help="By default, text.")] = None,
    word_timestamps: Annotated[bool, typer.Option("--word-timestamps", help="Time each word as well.")] = False,
    language: Annotated[str | None, typer.Option(help="The spoken one, such as de. By default, detected.")] = None,
    translate: Annotated[bool | None, typer.Option(help="Translate the speech into English.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Names and spellings to expect.")] = None,
    suppress_token: Annotated[
        list[int] | None, typer.Option(help="An id never to write, besides the checkpoint's. May be repeated.")
    ] = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams.")] = None,
    temperature: Annotated[
        list[float] | None, typer.Option(help="Those to try in turn on a doubtful window. By default, 0 to 1.")
    ] = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Write down speech, as text, subtitles or JSON."""
    from jquant.errors import InputError
    from jquant.pipelines.speech.audio import open_audio

    if as_json and output_format not in (None, Format.JSON):
        raise InputError(f"--json and --format {output_format} contradict each other; give one.")
    chosen = Format.JSON if as_json else output_format or Format.TEXT
    if chosen in (Format.SRT, Format.VTT) and len(files) > 1:
        raise InputError("Subtitles are for one recording; run the command once for each.")
    if word_timestamps and chosen is Format.TEXT:
        raise InputError("Plain text has no place for --word-timestamps; add --json.")
    # A wrong path should not wait for the model.
    for file in files:
        open_audio(file)
    pipeline = jquant.pipeline(
        model,
        "automatic-speech-recognition",
        quantize=quantize,
        dtype=dtype,
        backend=backend,
        mesh=mesh,
        revision=revision,
    )
    suppressed = pipeline.model.origin.generation_config.get("suppress_tokens", [])
    options = {
        "language": language,
        "translate": translate,
        "prompt": prompt,
        "suppress_tokens": [*suppressed, *suppress_token] if suppress_token else None,
        "num_beams": num_beams,
        "temperature": temperature or None,
    }
    timestamps = "word" if word_timestamps else None if chosen is Format.TEXT else "segment"
    start = time.perf_counter()
    transcripts = pipeline.transcribe(files, timestamps=timestamps, **options)
    for transcript in transcripts:
        # Both subtitle formats are read as UTF-8, whatever the locale.
        typer.echo(getattr(transcript, f"to_{chosen}")().encode(), nl=False)
    heard = ", ".join(sorted({transcript.language for transcript in transcripts} - {None}))
    seconds = sum(transcript.duration for transcript in transcripts)
    print(f"{seconds:.1f} s of audio{heard and f' ({heard})'} in {time.perf_counter() - start:.1f} s", file=sys.stderr)
