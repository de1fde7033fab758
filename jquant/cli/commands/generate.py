import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Model, Quantize, Revision
from jquant.cli.texts import Encoding, read_text

_TASKS = ("text-generation", "translation", "summarization")


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="The text, unless --file holds it.", show_default=False)] = None,
    file: Annotated[Path | None, typer.Option(help="A file that holds the text, or - for standard input.")] = None,
    encoding: Encoding = "utf-8",
    quantize: Quantize = None,
    task: Annotated[str | None, typer.Option(help=f"{', '.join(_TASKS)}. By default, the model's.")] = None,
    source_language: Annotated[str | None, typer.Option(help="The model's code for the text's language.")] = None,
    target_language: Annotated[str | None, typer.Option(help="Its code for the language to translate into.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 256, or what the model has room for.")] = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="Do not end before this many.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens with this total share.")] = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams; the text comes at once.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, repeats get less likely.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Apply the chat template. By default, if there is one.")] = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Answer, continue, translate or summarize a text, streaming the result."""
    from jquant.errors import InputError

    if (prompt is None) == (file is None):
        raise InputError("Give the prompt either as an argument or with --file.")
    if not (prompt := prompt if file is None else read_text(file, encoding)):
        raise InputError("The prompt is empty; give it at least one word.")
    if task not in (None, *_TASKS):
        raise InputError(f"--task is {task!r}; choose from {', '.join(_TASKS)}.")
    pipeline = jquant.pipeline(model, task, quantize=quantize, dtype=dtype, backend=backend, revision=revision)
    if pipeline.task not in _TASKS:
        raise InputError(f"This model does {pipeline.task}, and continues no text; see jquant --help for its command.")
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    pieces, start = [], time.perf_counter()
    for piece in pipeline.stream(
        prompt,
        chat=chat,
        source_language=source_language,
        target_language=target_language,
        num_beams=num_beams,
        repetition_penalty=repetition_penalty,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        do_sample=any(value is not None for value in sampling.values()) or None,
        seed=seed,
        **sampling,
    ):
        pieces.append(piece)
        if not as_json:
            print(piece.text, end="", flush=True)
    count = sum(len(piece.tokens) for piece in pieces)
    # The first piece waits for the prompt and for compilation, so the clock starts when it arrives.
    later = count - len(pieces[0].tokens) if pieces else 0
    speed = later / (pieces[-1].time - pieces[0].time) if later else None
    overall = count / (time.perf_counter() - start)
    size = jquant.weight_bytes(pipeline.model)
    result = {
        "text": "".join(p.text for p in pieces),
        "tokens": count,
        "tokens_per_second": speed,
        "weight_bytes": size,
    }
    print(json.dumps(result) if as_json else "", flush=True)
    rate = f"{overall:.1f} tokens/s with the prompt and compilation" if speed is None else f"{speed:.1f} tokens/s"
    print(f"{count} tokens, {rate}, {size:,} weight bytes ({size / 1e6:.1f} MB)", file=sys.stderr)
