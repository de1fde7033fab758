import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from jquant.cli.options import Backend, Json, Mesh, Model, Revision
from jquant.cli.texts import read_verbatim


def eval(
    model: Model,
    files: Annotated[list[Path], typer.Argument(help="A text; or sentences to translate; or audio files.")],
    quantize: Annotated[
        list[str] | None,
        typer.Option(
            "--quantize",
            "-q",
            help="A scheme, 'none', or a quantized model's folder, to compare with the float model. Repeat it.",
        ),
    ] = None,
    calibration: Annotated[Path | None, typer.Option(help="Text or JSON Lines to calibrate every scheme on.")] = None,
    references: Annotated[Path | None, typer.Option(help="A translation or a transcript on each line.")] = None,
    encoding: Annotated[str, typer.Option(help="That of the text, sentences and references.")] = "utf-8",
    windows: Annotated[int | None, typer.Option(min=0, help="Of a text: how many; 0 is all. By default 16.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens in each window. By default 512.")] = None,
    language: Annotated[str | None, typer.Option(help="Of speech: the spoken one. By default, detected.")] = None,
    source_language: Annotated[str | None, typer.Option(help="Of a translation: the model's code, such as en.")] = None,
    target_language: Annotated[str | None, typer.Option(help="Of a translation: the model's code, such as de.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Asks for a translation, with {} for the sentence.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Also print each layer's error.")] = False,
    speed: Annotated[bool, typer.Option(help="Time each model.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw loss against size and speed: a .png, .svg or .pdf.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples in each teacher-forced pass.")] = 1,
    dtype: Annotated[str | None, typer.Option(help="Of the schemes' arithmetic: float32, bfloat16 or float16.")] = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure the size, loss and speed of schemes against the float model."""
    from jquant import evaluation
    from jquant.errors import InputError
    from jquant.evaluation.plotting import check_destination

    if plot is not None:
        if not quantize:
            raise InputError("--plot compares schemes with the float model; name at least one with --quantize.")
        check_destination(plot)
    options = {
        "windows": windows,
        "length": length,
        "language": language,
        "source_language": source_language,
        "target_language": target_language,
        "prompt": prompt,
    }
    data = _data(files, references, encoding, {name: value for name, value in options.items() if value is not None})
    report = evaluation.evaluate(
        model,
        data,
        quantize or (),
        calibration=calibration,
        layers=layers,
        speed=speed,
        batch_size=batch_size,
        dtype=dtype,
        backend=backend,
        mesh=mesh,
        revision=revision,
    )
    print(json.dumps(report.as_dict()) if as_json else report.table(), flush=True)
    if plot is not None:
        evaluation.plot(report, plot)


def _data(paths: list[Path], references: Path | None, encoding: str, options: dict[str, Any]) -> Any:
    """Speech if the files are audio, or else a translation if there are references, or else a text."""
    from jquant import evaluation
    from jquant.cli import eval_files as files
    from jquant.errors import InputError

    kind: Any
    content: dict[str, Any]
    if any(map(files.is_audio, paths)):
        recordings, transcripts = files.read_recordings(paths, references, encoding)
        kind, subject, content = evaluation.Speech, "audio", {"recordings": recordings, "transcripts": transcripts}
    elif len(paths) > 1:
        raise InputError("Give one text file, or any number of audio files. Each scheme needs its own --quantize.")
    elif references is not None:
        sources, translations = files.read_pairs(paths[0], references, encoding)
        kind, subject, content = evaluation.Translation, "translation", {"sources": sources, "references": translations}
    else:
        kind, subject, content = (
            evaluation.Text,
            "a text without --references",
            {"text": read_verbatim(paths[0], encoding)},
        )
    if unused := sorted(options.keys() - {field.name for field in dataclasses.fields(kind)}):
        raise InputError(f"--{unused[0].replace('_', '-')} does not apply to {subject}; leave it out.")
    return kind(**content, **options | ({"windows": None} if options.get("windows") == 0 else {}))
