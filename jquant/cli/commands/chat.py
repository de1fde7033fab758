import contextlib
import importlib
import io
import json
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jquant
from jquant.cli import generating
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision

if TYPE_CHECKING:
    from jquant.pipelines.text.conversation import Conversation

# A second Ctrl-C within this time ends the chat, or piped input could be left only at its end.
_QUIT_SECONDS = 1


def chat(
    model: Model,
    quantize: Quantize = None,
    system: generating.System = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="Of each answer. By default 1,024.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Forget old turns to stay within this many tokens. By default, the model's.")
    ] = None,
    stop: generating.Stop = None,
    temperature: generating.Temperature = None,
    top_k: generating.TopK = None,
    top_p: generating.TopP = None,
    min_p: generating.MinP = None,
    seed: generating.Seed = None,
    repetition_penalty: generating.RepetitionPenalty = None,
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
    """Talk with a model. Each line of standard input is a message."""
    from jquant.errors import InputError
    from jquant.pipelines.text.conversation import Conversation

    loading: dict[str, Any] = {"quantize": quantize, "dtype": dtype, "backend": backend, "mesh": mesh}
    options = generating.draft_options(draft, draft_tokens, **loading)
    options |= generating.sampling_options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    conversation = Conversation(
        jquant.pipeline(model, revision=revision, **loading),
        system,
        context=context,
        max_new_tokens=max_new_tokens,
        stop_strings=stop or None,
        seed=seed,
        repetition_penalty=repetition_penalty,
        prompt_lookup_num_tokens=prompt_lookup,
        cache_dtype=cache_dtype,
        **options,
    )
    is_typed, last_interrupt = sys.stdin.isatty(), -float("inf")
    for message in _typed() if is_typed else _piped():
        if not (message := message.strip()):
            continue
        try:
            _answer(conversation, message, as_json)
        except KeyboardInterrupt:
            if time.monotonic() - last_interrupt < _QUIT_SECONDS:
                raise
            last_interrupt = time.monotonic()
            _note("The answer was stopped.")
        except InputError as error:
            # A person can try another message, but a script's later ones would answer to nothing.
            if not is_typed:
                raise
            _note(str(error))


def _typed() -> Iterator[str]:
    # This gives `input` its line editing and history, where Python was built with it.
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")
    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
    print(file=sys.stderr)


def _piped() -> Iterator[str]:
    assert isinstance(sys.stdin, io.TextIOWrapper)
    # Bytes that are no UTF-8 are refused with their line, and not with those before it.
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return sys.stdin


def _answer(conversation: "Conversation", message: str, as_json: bool) -> None:
    answer, forgotten, pieces = generating.Answer(), conversation.forgotten, conversation.stream(message)
    try:
        answer.collect(pieces, echo=not as_json)
    finally:
        print(json.dumps(answer.record() | {"reused_tokens": conversation.cache.reused}) if as_json else "", flush=True)
    if dropped := conversation.forgotten - forgotten:
        turns = "turn was" if dropped == 1 else f"{dropped} turns were"
        _note(f"The context of {conversation.context} tokens was nearly full, so the oldest {turns} forgotten.")
    if answer.tokens == conversation.answer_limit:
        _note(f"The answer reached its limit of {answer.tokens} tokens.")


def _note(text: str) -> None:
    print("jquant:", text, file=sys.stderr)
