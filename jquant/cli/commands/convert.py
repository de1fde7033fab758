import json
from pathlib import Path
from typing import Annotated

import typer

import jquant
from jquant.cli.options import Json, Model, Quantize, Revision


def convert(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="Where to write the converted model.")],
    quantize: Quantize = None,
    calibration: Annotated[Path | None, typer.Option(help="Text or JSON Lines to calibrate the scheme on.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="Of the matrices that stay float: float32, bfloat16 or float16.")
    ] = None,
    activation_scales: Annotated[Path | None, typer.Option(help="A SmoothQuant file to smooth with first.")] = None,
    copy_files: Annotated[
        list[str] | None, typer.Option(help="Another of the model's files to carry along; can be repeated.")
    ] = None,
    revision: Revision = None,
    subfolder: Annotated[str | None, typer.Option(help="The folder within MODEL that holds the checkpoint.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", "--force", help="Replace a model that jquant saved there.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Save a checkpoint in jquant's format, a layer at a time."""
    written = jquant.convert(
        model,
        folder,
        quantize=quantize,
        calibration=calibration,
        dtype=dtype,
        activation_scales=activation_scales,
        copy_files=copy_files or (),
        revision=revision,
        subfolder=subfolder,
        overwrite=overwrite,
    )
    size = sum(path.stat().st_size for path in written)
    result = {"folder": str(folder), "files": [str(path) for path in written], "bytes": size}
    print(json.dumps(result) if as_json else f"Wrote {len(written)} files to {folder} ({size / 1e6:,.1f} MB).")
