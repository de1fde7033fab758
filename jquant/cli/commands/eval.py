import json
from pathlib import Path
from typing import Annotated

import typer

from jquant.cli.options import Backend, Json, Model, Revision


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
    windows: Annotated[int | None, typer.Option(min=0, help="Of a text: how many; 0 is all. By default 16.")] = None,
    length: Annotated[int | None, typer.Option(help="Tokens in each window. By default 512.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Also print each layer's error.")] = False,
    speed: Annotated[bool, typer.Option(help="Time each model.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw loss against size and speed: a .png, .svg or .pdf.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Examples in each teacher-forced pass.")] = 1,
    dtype: Annotated[str | None, typer.Option(help="Of the schemes' arithmetic: float32, bfloat16 or float16.")] = None,
    backend: Backend = "auto",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure the size, loss and speed of schemes against the float model."""
    from jquant import evaluation
    from jquant.errors import InputError
    from jquant.evaluation.files import read_text
    from jquant.evaluation.plotting import check_destination

    if plot is not None:
        if not quantize:
            raise InputError("--plot compares schemes with the float model; name at least one with --quantize.")
        check_destination(plot)
    data = evaluation.Text(
        text="".join(map(read_text, files)), windows=16 if windows is None else windows or None, length=length
    )
    report = evaluation.evaluate(
        model,
        data,
        quantize or (),
        layers=layers,
        speed=speed,
        batch_size=batch_size,
        dtype=dtype,
        backend=backend,
        revision=revision,
    )
    print(json.dumps(report.as_dict()) if as_json else report.table(), flush=True)
    if plot is not None:
        evaluation.plot(report, plot)
