import json
import sys
from typing import Annotated

import typer

import jquant
from jquant.cli.options import Backend, Dtype, Json, Model, Quantize, Revision


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue.")],
    quantize: Quantize = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 256, or what the model has room for.")] = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="Do not end before this many.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample at this temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens with this total share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Apply the chat template. By default, if there is one.")] = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Answer or continue a prompt, streaming the text."""
    pipeline = jquant.pipeline(model, quantize=quantize, dtype=dtype, backend=backend, revision=revision)
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    pieces = []
    for piece in pipeline.stream(
        prompt,
        chat=chat,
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
    speed = (count - len(pieces[0].tokens)) / (pieces[-1].time - pieces[0].time) if len(pieces) > 1 else None
    size = jquant.weight_bytes(pipeline.model)
    result = {
        "text": "".join(p.text for p in pieces),
        "tokens": count,
        "tokens_per_second": speed,
        "weight_bytes": size,
    }
    print(json.dumps(result) if as_json else "", flush=True)
    rate = "too few to time in tokens/s" if speed is None else f"{speed:.1f} tokens/s"
    print(f"{count} tokens, {rate}, {size:,} weight bytes ({size / 1e6:.1f} MB)", file=sys.stderr)
