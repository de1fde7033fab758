import dataclasses
import json
from typing import Annotated, Any

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision
from jquant.cli.texts import BatchSize, Encoding, LinesFile, Texts, Truncate, given_texts

# The options that each task takes. The tasks that read in windows never need to truncate.
_OPTIONS = {
    "text-classification": ("query", "top_k", "truncate"),
    "text-ranking": ("query", "truncate"),
    "token-classification": (),
    "question-answering": ("query",),
    "fill-mask": ("top_k", "truncate"),
}


def classify(
    model: Model,
    texts: Texts = None,
    file: LinesFile = None,
    encoding: Encoding = "utf-8",
    query: Annotated[
        str | None,
        typer.Option("--query", "--question", help="The first text of each pair: a query, question or premise."),
    ] = None,
    task: Annotated[str | None, typer.Option(help=f"{', '.join(_OPTIONS)}. By default, the model's.")] = None,
    quantize: Quantize = None,
    top_k: Annotated[int | None, typer.Option(help="Give this many labels, or guesses for a mask.")] = None,
    truncate: Truncate = False,
    batch_size: BatchSize = 32,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Label, rank or tag texts, find an answer in them, or fill their masks.

    Each line of the output has a text's number and one of its results, separated by tabs.
    """
    from jquant.errors import InputError

    items = given_texts(texts, file, encoding)
    pipeline = jquant.pipeline(
        model,
        task,
        batch_size=batch_size,
        quantize=quantize,
        dtype=dtype,
        backend=backend,
        mesh=mesh,
        revision=revision,
    )
    if pipeline.task not in _OPTIONS:
        raise InputError(f"This model does {pipeline.task}, which gives no labels; see jquant --help for its command.")
    options = {"query": query, "top_k": top_k, "truncate": truncate or None}
    given = {name: value for name, value in options.items() if value is not None}
    if refused := [name for name in given if name not in _OPTIONS[pipeline.task]]:
        raise InputError(f"--{refused[0].replace('_', '-')} does not apply to {pipeline.task}, so leave it out.")
    if query is None and pipeline.task in ("text-ranking", "question-answering"):
        raise InputError(f"This model does {pipeline.task}, so give it a --query.")
    results = pipeline(given.pop("query"), items, **given) if query is not None else pipeline(items, **given)
    records = [_records(result) for result in results]
    if as_json:
        print(json.dumps([{"text": text, "results": found} for text, found in zip(items, records, strict=True)]))
        return
    for number, found in enumerate(records, 1):
        for record in found:
            fields = (f"{v:.4f}" if isinstance(v, float) else " ".join(str(v).split()) for v in record.values())
            print(number, *fields, sep="\t")


def _records(result: Any) -> list[dict[str, Any]]:
    """The result of any of the tasks for one text, as flat records."""
    match result:
        case float():
            return [{"score": result}]
        case [list(), *_]:
            return [{"mask": mask} | record for mask, guesses in enumerate(result, 1) for record in _records(guesses)]
        case list():
            return [record for item in result for record in _records(item)]
    return [{name: value for name, value in dataclasses.asdict(result).items() if value is not None}]
