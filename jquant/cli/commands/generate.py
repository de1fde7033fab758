import dataclasses
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import jquant
from jquant.cli import generating
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision
from jquant.cli.prompts import Format, Line, read_prompts
from jquant.cli.texts import BatchSize, Encoding, read_text

_TASKS = ("text-generation", "translation", "summarization")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# The backslash, and whatever some reader takes for the end of a line.
_ESCAPED = re.compile("[\\\\\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def generate(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="The text, unless a file holds it.", show_default=False)] = None,
    file: Annotated[Path | None, typer.Option(help="A file that holds the text, or - for standard input.")] = None,
    input_file: Annotated[
        Path | None, typer.Option("--input", help="A file with a prompt on each line, or -. Each result takes a line.")
    ] = None,
    input_format: Annotated[Format | None, typer.Option(help="By default, from its name and first line.")] = None,
    encoding: Encoding = "utf-8",
    batch_size: BatchSize = 32,
    quantize: Quantize = None,
    task: Annotated[str | None, typer.Option(help=f"{', '.join(_TASKS)}. By default, the model's.")] = None,
    source_language: Annotated[str | None, typer.Option(help="The model's code for the text's language.")] = None,
    target_language: Annotated[str | None, typer.Option(help="Its code for the language to translate into.")] = None,
    chat: Annotated[bool | None, typer.Option(help="Apply the chat template. By default, if there is one.")] = None,
    system: generating.System = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 256, or what the model has room for.")] = None,
    min_new_tokens: Annotated[int | None, typer.Option(help="Do not end before this many.")] = None,
    stop: generating.Stop = None,
    temperature: generating.Temperature = None,
    top_k: generating.TopK = None,
    top_p: generating.TopP = None,
    min_p: generating.MinP = None,
    seed: generating.Seed = None,
    num_beams: Annotated[int | None, typer.Option(help="Search with this many beams; the text comes at once.")] = None,
    length_penalty: Annotated[float | None, typer.Option(help="The higher, the more beams favour long texts.")] = None,
    repetition_penalty: generating.RepetitionPenalty = None,
    no_repeat_ngram_size: Annotated[int | None, typer.Option(help="Repeat no run of this many tokens.")] = None,
    prompt_lookup: generating.PromptLookup = None,
    draft: generating.Draft = None,
    draft_tokens: generating.DraftTokens = None,
    cache_dtype: generating.CacheDtype = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Answer, continue, translate or summarize a text, streaming the result, or each line of a file."""
    from jquant.errors import InputError

    if [prompt, file, input_file].count(None) != 2:
        raise InputError("Give the prompt either as an argument or with --file, or give many with --input.")
    if input_format is not None and input_file is None:
        raise InputError("--input-format describes the file of --input; name that too.")
    if system is not None and chat is False:
        raise InputError("--system needs the chat template, which --no-chat turns off.")
    if task not in (None, *_TASKS):
        raise InputError(f"--task is {task!r}; choose from {', '.join(_TASKS)}.")
    lines = None if input_file is None else read_prompts(input_file, encoding, input_format)
    if lines is None and not (prompt := prompt if file is None else read_text(file, encoding)):
        raise InputError("The prompt is empty; give it at least one word.")
    loading: dict[str, Any] = {"quantize": quantize, "dtype": dtype, "backend": backend, "mesh": mesh}
    options = generating.draft_options(draft, draft_tokens, **loading)
    pipeline = jquant.pipeline(model, task, batch_size=batch_size, revision=revision, **loading)
    if pipeline.task not in _TASKS:
        raise InputError(f"This model does {pipeline.task}, and continues no text; see jquant --help for its command.")
    options |= generating.sampling_options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    options.update(
        chat=chat,
        source_language=source_language,
        target_language=target_language,
        max_new_tokens=max_new_tokens,
        min_new_tokens=min_new_tokens,
        stop_strings=stop or None,
        seed=seed,
        num_beams=num_beams,
        length_penalty=length_penalty,
        repetition_penalty=repetition_penalty,
        no_repeat_ngram_size=no_repeat_ngram_size,
        prompt_lookup_num_tokens=prompt_lookup,
        cache_dtype=cache_dtype,
    )
    start, size, speed = time.perf_counter(), jquant.weight_bytes(pipeline.model), None
    if lines is None:
        answer = generating.Answer()
        answer.collect(pipeline.stream(_with_system(prompt, system), **options), echo=not as_json)
        print(json.dumps(answer.record() | {"weight_bytes": size}) if as_json else "", flush=True)
        count, speed = answer.tokens, answer.speed
    else:
        from tqdm import tqdm

        count = 0
        for line, text, tokens in _answer_lines(pipeline, lines, system, options):
            record = {"input": line.value, "text": text, "tokens": tokens}
            with tqdm.external_write_mode():
                print(json.dumps(record) if as_json else _one_line(text), flush=True)
            count += tokens
    overall = count / (time.perf_counter() - start)
    rate = f"{overall:.1f} tokens/s with the prompt and compilation" if speed is None else f"{speed:.1f} tokens/s"
    print(f"{count} tokens, {rate}, {size:,} weight bytes ({size / 1e6:.1f} MB)", file=sys.stderr)


def _answer_lines(
    pipeline: Any, lines: list[Line], system: str | None, options: dict[str, Any]
) -> Iterator[tuple[Line, str, int]]:
    """Each line with its text and how many tokens that took."""
    from jquant.errors import InputError, LogitsError
    from jquant.generation.options import Options

    known = {field.name for field in dataclasses.fields(Options)} | {"seed", "source_language", "target_language"}
    known.remove("output_logprobs")
    if unused := sorted({name for line in lines for name in line.fields} - known):
        print(f"jquant: These fields are not options, and have no effect: {', '.join(unused)}.", file=sys.stderr)
    asked = [line for line in lines if line.prompt]
    items = []
    for line in asked:
        own = {name: line.fields[name] for name in line.fields.keys() & known}
        sampling = generating.sampling_options(**{name: own.get(name) for name in _SAMPLING})
        items.append({"prompt": _with_system(line.prompt, system)} | sampling | own)
    try:
        results = pipeline.results(items, **options)
        for line in lines:
            piece = next(results) if line.prompt else None
            yield (line, "", 0) if piece is None else (line, piece.text, len(piece.tokens))
    except (InputError, LogitsError) as error:
        message = re.sub(r"^Prompt (\d+):", lambda found: f"Line {asked[int(found[1])].number}:", str(error))
        raise type(error)(message) from error


def _with_system(prompt: Any, system: str | None) -> Any:
    """A conversation's own system prompt wins."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is None or (isinstance(messages[0], dict) and messages[0].get("role") == "system"):
        return prompt
    return [{"role": "system", "content": system}, *messages]


def _one_line(text: str) -> str:
    return _ESCAPED.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
