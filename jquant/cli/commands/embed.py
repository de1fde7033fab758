import json
from typing import Annotated

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision
from jquant.cli.texts import BatchSize, Encoding, LinesFile, Texts, Truncate, given_texts


def embed(
    model: Model,
    texts: Texts = None,
    file: LinesFile = None,
    encoding: Encoding = "utf-8",
    quantize: Quantize = None,
    prompt_name: Annotated[str | None, typer.Option(help="One of the checkpoint's prompts, such as query.")] = None,
    prompt: Annotated[str | None, typer.Option(help="A text to put in front of each.")] = None,
    pooling: Annotated[str | None, typer.Option(help="Such as mean or cls. By default, the checkpoint's.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Scale the vectors to length 1.")] = False,
    truncate: Truncate = False,
    batch_size: BatchSize = 32,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Print a vector for each text, one a line."""
    items = given_texts(texts, file, encoding)
    pipeline = jquant.pipeline(
        model,
        "feature-extraction",
        batch_size=batch_size,
        quantize=quantize,
        dtype=dtype,
        backend=backend,
        mesh=mesh,
        revision=revision,
    )
    vectors = pipeline(
        items, prompt_name=prompt_name, prompt=prompt, pooling=pooling, normalize=normalize, truncate=truncate
    )
    if as_json:
        print(json.dumps([{"text": text, "embedding": v.tolist()} for text, v in zip(items, vectors, strict=True)]))
        return
    for vector in vectors:
        print(*vector)
