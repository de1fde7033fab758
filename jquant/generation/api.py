"""`generate`, `stream` and `generate_many`."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jquant.errors import InputError, LogitsError
from jquant.generation import drivers, parsing
from jquant.generation.history import NO_TOKEN, History, namespace
from jquant.generation.inputs import Inputs, one_prompt
from jquant.generation.processors import LogitsProcessor
from jquant.generation.refilling import run_queue
from jquant.generation.request import Request, prepare, random_key, spans_processes
from jquant.generation.sampling import nth_seed
from jquant.generation.search import Progress
from jquant.generation.stepping import language_decoder
from jquant.generation.steps import Weights
from jquant.models import Output, Transformer
from jquant.models.validation import ArrayLike, is_traced


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Generated:
    """`R` rows: `num_return_sequences` adjacent ones for each prompt.

    Attributes:
        sequences: `[R, T + N]`, the decoder's prompt as it was given, then the new tokens, then padding.
        sequences_scores: `[R]`, from beam search: each row's log-probability with its length penalty.
        logprobs: `[R, N]`, with `output_logprobs`: those of the new tokens after the logits processors, then zeros.
    """

    sequences: jax.Array
    sequences_scores: jax.Array | None = None
    logprobs: jax.Array | None = None


def generate(
    model: Transformer,
    input_ids: ArrayLike | None = None,
    attention_mask: ArrayLike | None = None,
    *,
    input_features: ArrayLike | None = None,
    encoder_outputs: Output | None = None,
    decoder_input_ids: ArrayLike | None = None,
    decoder_attention_mask: ArrayLike | None = None,
    logits_processor: Sequence[LogitsProcessor] = (),
    seed: int | jax.Array | None = None,
    key: jax.Array | None = None,
    **options: Any,
) -> Generated:
    """Continues each row of `input_ids`, or decodes from it if the model has an encoder. Padding may be on either side.

    Under `jax.jit` the result always has `max_new_tokens` new columns, and -1 in place of a `LogitsError`.

    Args:
        encoder_outputs: the result of `model.encode`, in place of the encoder's input.
        decoder_input_ids: what the output of an encoder-decoder begins with.
        logits_processor: pytrees or functions `(history, logits) -> logits`, which run inside the compiled loop.
        seed: makes sampling repeatable, as `key` does.
        options: under transformers' names. The checkpoint's generation config gives their defaults. Besides
            them, `tokenizer` for stop strings, `assistant_model` and `prompt_cache`.
    """
    request = prepare(
        model,
        dict(
            options,
            input_ids=input_ids,
            attention_mask=attention_mask,
            input_features=input_features,
            encoder_outputs=encoder_outputs,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            logits_processor=logits_processor,
            seed=seed,
            key=key,
        ),
    )
    return jax.device_put(_generate(request))


def stream(
    model: Transformer, input_ids: ArrayLike | None = None, attention_mask: ArrayLike | None = None, **arguments: Any
) -> Iterator[np.ndarray]:
    """Yields the new tokens of `generate`, which takes the same arguments, a few columns `[R, n]` at a time.

    Beam search knows its tokens only at the end, so they come all at once.
    """
    request = prepare(model, dict(arguments, input_ids=input_ids, attention_mask=attention_mask))
    if request.options.output_logprobs:
        raise InputError("stream yields only tokens; for output_logprobs, call generate.")
    if request.is_traced:
        raise InputError("stream cannot run under jit; call generate there.")
    return _columns(request)


def generate_many(
    model: Transformer, prompts: Iterable[ArrayLike | Mapping[str, Any]], *, batch_size: int = 16, **options: Any
) -> Iterator[Generated]:
    """Yields, in order, what `generate` gives each prompt alone. When a prompt ends, the next takes its rows.

    Args:
        prompts: each is a list of ids, or a mapping of `generate`'s inputs without their batch axis and of options for
            that prompt alone. They are read as rows come free.
        batch_size: the rows that are decoded together, of which a prompt takes one for each beam or sample.
        options: those of `generate`. Each prompt gets a seed of its own, from `seed` or `key` and its index.
    """
    language_decoder(model, "generate_many")
    rows = parsing.whole(1)("batch_size", batch_size)
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be an iterable of prompts, not a {type(prompts).__name__}.")
    if inputs := options.keys() & Inputs.__annotations__.keys():
        raise InputError(f"Pass {', '.join(sorted(inputs))} with each prompt, in a dict.")
    key = random_key(options.pop("seed", None), options.pop("key", None), is_shared=spans_processes(model))
    if is_traced(jax.device_put(np.int32(0)), key):
        raise InputError("generate_many cannot run under jit; call generate there.")
    return _results(model, prompts, rows, key, options)


def _results(
    model: Transformer, prompts: Iterable[Any], rows: int, key: Any, options: Mapping[str, Any]
) -> Iterator[Generated]:
    flatten = functools.cache(Weights.of)
    failures: list[Exception] = []

    def requests() -> Iterator[Request]:
        try:
            for index, prompt in enumerate(prompts):
                with _naming_prompt(index):
                    own = one_prompt(prompt)
                    seed = {} if own.keys() & {"seed", "key"} else {"seed": int(nth_seed(key, np.uint32(index)))}
                    request = prepare(model, {**options, **seed, **own}, flatten)
                yield request
        except Exception as error:
            # It is raised once the prompts before it have their results.
            failures.append(error)

    for index, (request, progress) in enumerate(run_queue(requests(), rows)):
        with _naming_prompt(index):
            result = _result(request, progress)
        yield jax.device_put(result)
    if failures:
        raise failures[0]


@contextlib.contextmanager
def _naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except (InputError, LogitsError) as error:
        raise type(error)(f"Prompt {index}: {error}") from None


def _generate(request: Request) -> Generated:
    if request.is_traced:
        return _result(request, drivers.run_traced(request))
    (progress,) = collections.deque(drivers.run_on_host(request), maxlen=1)
    return _result(request, progress)


def _result(request: Request, progress: Progress) -> Generated:
    history, scores = request.search.results(progress)
    count = request.max_new_tokens
    if not request.is_traced:
        _check(history)
        count = int((history.lengths - history.prompt_lengths).max())
    prompts = request.given.repeat(request.options.num_return_sequences, axis=0)
    tokens = history.columns(history.tokens, 0, count, request.options.padding)
    return Generated(
        sequences=namespace(history).concatenate([prompts, tokens], axis=1),
        sequences_scores=scores,
        logprobs=None if history.logprobs is None else history.columns(history.logprobs, 0, count, 0),
    )


def _columns(request: Request) -> Iterator[np.ndarray]:
    if request.options.num_beams > 1:
        yield np.asarray(_generate(request).sequences)[:, request.given.shape[1] :]
        return
    done = 0
    for progress in drivers.run_on_host(request, is_streamed=True):
        history = progress.history
        _check(history)
        if history.step > done:
            yield history.columns(history.tokens, done, int(history.step), request.options.padding)
        done = int(history.step)


def _check(history: History) -> None:
    failed = history.tokens[np.arange(len(history.tokens)), history.lengths - 1] == NO_TOKEN
    if failed.any():
        raise LogitsError(
            f"No token could be picked for row {failed.argmax()}: its logits are NaN or infinite, or the options rule "
            'out every token. If the model overflows in float16, load it with dtype="bfloat16" or "float32".'
        )
