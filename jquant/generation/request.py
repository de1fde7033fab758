"""Turns the arguments of `generate` into everything that the compiled programs need."""

import dataclasses
import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jquant.cache import Cache
from jquant.errors import InputError
from jquant.generation import buckets
from jquant.generation.beams import BeamSearch
from jquant.generation.contexts import Contexts
from jquant.generation.decoder import Decoder
from jquant.generation.history import NO_TOKEN, History, namespace
from jquant.generation.inputs import Inputs, source_and_prompt
from jquant.generation.options import Options, resolve_options
from jquant.generation.processors import LogitsProcessor, build_processors
from jquant.generation.reuse import PromptCache
from jquant.generation.sampling import Sampler
from jquant.generation.search import Progress, RowSearch, Search
from jquant.generation.speculation import CONVINCING_MATCH, Assistant, Drafter, Lookup
from jquant.generation.stepping import language_decoder
from jquant.generation.steps import Weights
from jquant.generation.stops import stop_strings
from jquant.models import Transformer
from jquant.models.io import StackInputs
from jquant.models.validation import check_length, is_traced

# Lower temperatures would be flushed to zero in float32.
_LOWEST_TEMPERATURE = 1e-30
_OBJECTS = ("seed", "key", "logits_processor", "tokenizer", "assistant_model", "prompt_cache")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Attributes:
    decoders: the model, and then any assistant.
    given: `[B, T]`, the decoder's prompt as the result repeats it.
    prompts: the same with each row's `lengths[b]` tokens first, and then `NO_TOKEN`.
    is_traced: whether the caller is being traced, so that no value can be read.
    """

    decoders: tuple[Decoder, ...]
    drafter: Drafter | None
    prompt_cache: PromptCache | None
    options: Options
    given: Any
    prompts: Any
    lengths: Any
    search: Search
    max_new_tokens: int
    is_traced: bool

    def for_each_decoder(self, fill: Callable[[Decoder], Cache]) -> tuple[Cache, ...]:
        # The model goes last, so that it is of the model that `PromptCache.reused` tells.
        return tuple(map(fill, self.decoders[::-1]))[::-1]

    def start(self, capacity: int) -> Progress:
        xp, (batch, width) = namespace(self.prompts, self.lengths), self.prompts.shape
        history = History(
            tokens=xp.pad(self.prompts, ((0, 0), (0, capacity - width)), constant_values=NO_TOKEN),
            lengths=self.lengths,
            prompt_lengths=self.lengths,
            step=xp.zeros((), np.int32),
            logprobs=xp.zeros((batch, capacity), np.float32) if self.options.output_logprobs else None,
        )
        return self.search.start(history.take(np.arange(batch).repeat(self.search.copies)))


def prepare(
    model: Transformer, arguments: Mapping[str, Any], flatten: Callable[[Transformer], Weights] = Weights.of
) -> Request:
    spec, vocabulary = language_decoder(model, "generate"), _vocabulary(model)
    given = {name: value for name, value in arguments.items() if value is not None}
    inputs = cast(Inputs, {name: given.pop(name) for name in Inputs.__annotations__ if name in given})
    objects = {name: given.pop(name) for name in _OBJECTS if name in given}
    options = resolve_options(model.origin.generation_config, given, vocabulary=vocabulary, others=[*inputs, *objects])
    source, prompt = source_and_prompt(model, inputs, options)
    assert prompt.ids is not None
    xp, width = namespace(prompt), prompt.ids.shape[1]
    mask = xp.ones(prompt.ids.shape, bool) if prompt.mask is None else xp.asarray(prompt.mask)
    lengths = mask.sum(1, dtype=np.int32)
    longest = width if is_traced(lengths) else int(lengths.max())
    order = xp.argsort(~mask, axis=1, stable=True)[:, :longest]

    fewest, most = options.new_token_range(width)
    if spec.max_length is not None and not given.keys() & {"max_new_tokens", "max_length"}:
        asked = fewest if given.keys() & {"min_new_tokens", "min_length"} else 0
        most = min(most, max(spec.max_length - longest, asked, 1))
    check_length(spec, longest + most, f"The prompt of {longest} tokens with {most} new ones")

    decoders = [_decoder(model, flatten(model), source, options)]
    drafter: Drafter | None = None
    if (assistant := objects.get("assistant_model")) is not None:
        _check_assistant(assistant, model, inputs, longest + most)
        assistant_source, _ = source_and_prompt(assistant, inputs, options)
        decoders.append(_decoder(assistant, flatten(assistant), assistant_source, options))
        drafter = Assistant(count=options.num_assistant_tokens, weights=decoders[1].weights)
    elif options.prompt_lookup_num_tokens and options.num_beams == 1:
        size = max(options.max_matching_ngram_size, CONVINCING_MATCH)
        drafter = Lookup(count=options.prompt_lookup_num_tokens, size=size, source=_searched_source(source))

    key = random_key(objects.get("seed"), objects.get("key"), is_shared=options.samples and spans_processes(model))
    sampler = _sampler(options, key) if options.samples else None
    custom = objects.get("logits_processor", ())
    processors = build_processors(options, custom, sampler, width=width, fewest=fewest, most=most)
    search = _search(options, processors, sampler, objects.get("tokenizer"), most)
    # Under `jit`, `device_put` gives tracers even if every argument is a constant.
    traced = is_traced(jax.device_put(np.int32(0)), search, prompt, [(each.weights, each.source) for each in decoders])
    if traced and options.samples and not objects.keys() & {"seed", "key"}:
        raise InputError("Sampling under jit needs a `key` or `seed`.")
    _check_prompt_cache(objects.get("prompt_cache"), model, traced)
    return Request(
        decoders=tuple(decoders),
        drafter=drafter,
        prompt_cache=objects.get("prompt_cache"),
        options=options,
        given=prompt.ids,
        prompts=xp.take_along_axis(xp.where(mask, prompt.ids, NO_TOKEN), order, axis=1),
        lengths=lengths,
        search=search,
        max_new_tokens=most,
        is_traced=traced,
    )


def spans_processes(model: Transformer) -> bool:
    return model.mesh is not None and model.mesh.is_multi_process


def _vocabulary(model: Transformer) -> int:
    assert model.spec.vocabulary is not None
    return model.spec.vocabulary.size


def _decoder(model: Transformer, weights: Weights, source: Any, options: Options) -> Decoder:
    return Decoder(
        weights=weights,
        spec=model.spec,
        backend=model.backend,
        contexts=Contexts.of(model.spec),
        source=source,
        cache_dtype=options.cache_dtype,
        spans_processes=spans_processes(model),
    )


def _check_assistant(assistant: Transformer, model: Transformer, inputs: Inputs, length: int) -> None:
    spec, theirs, ours = language_decoder(assistant, "assistant_model"), _vocabulary(assistant), _vocabulary(model)
    if theirs != ours:
        raise InputError(f"assistant_model has {theirs} tokens and the model {ours}; they must share a tokenizer.")
    if (assistant.encoder is None) != (model.encoder is None):
        raise InputError("assistant_model must have an encoder if the model has one, and not otherwise.")
    if assistant.mesh != model.mesh:
        raise InputError("assistant_model must be loaded on the model's mesh.")
    if "encoder_outputs" in inputs:
        raise InputError("assistant_model runs its own encoder; pass the encoder's input in place of encoder_outputs.")
    check_length(spec, length, "For assistant_model, the prompt with its new tokens")


def _check_prompt_cache(prompt_cache: object, model: Transformer, traced: bool) -> None:
    if prompt_cache is None:
        return
    if not isinstance(prompt_cache, PromptCache):
        raise InputError(f"prompt_cache must be a jquant.PromptCache, not a {type(prompt_cache).__name__}.")
    if model.encoder is not None:
        raise InputError("Only decoder-only models take a prompt_cache; to reuse a source, pass encoder_outputs.")
    if traced:
        raise InputError("A prompt_cache cannot be used under jit; carry a cache there with prefill and decode_step.")


def _searched_source(source: Any) -> Any:
    """An encoder's text in one of a few widths, with `NO_TOKEN` for its padding and at its end."""
    if not isinstance(source, StackInputs) or source.ids is None:
        return None
    xp, width = namespace(source), source.ids.shape[1]
    ids = source.ids if source.mask is None else xp.where(source.mask, source.ids, NO_TOKEN)
    return xp.pad(ids, ((0, 0), (0, buckets.cache_capacity(width + 1, 1) - width)), constant_values=NO_TOKEN)


def random_key(seed: Any, key: Any, *, is_shared: bool) -> Any:
    """The key, or a seed from which the compiled loop makes one. If it `is_shared`, all processes get the same."""
    if key is not None:
        if seed is not None:
            raise InputError("Pass a seed or a key, not both.")
        is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if np.shape(key) != (() if is_typed else (2,)):
            raise InputError("key must be one key from `jax.random.key`; for a number, pass `seed`.")
        return key
    if seed is None:
        fresh = np.uint32(secrets.randbits(32))
        return np.uint32(multihost_utils.broadcast_one_to_all(fresh)) if is_shared else fresh
    if isinstance(seed, numbers.Integral):
        return np.uint32(int(seed) % 2**32)
    if not (isinstance(seed, jax.Array) and seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer)):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    return seed


def _real(value: float) -> Any:
    return np.float32(value)


def _sampler(options: Options, key: Any) -> Sampler:
    return Sampler(
        key=key,
        temperature=_real(max(options.temperature, _LOWEST_TEMPERATURE)),
        top_k=options.top_k,
        top_p=_real(options.top_p) if options.top_p < 1 else None,
        min_p=_real(options.min_p) if options.min_p > 0 else None,
    )


def _search(
    options: Options, processors: Sequence[LogitsProcessor], sampler: Sampler | None, tokenizer: object, most: int
) -> Search:
    common: dict[str, Any] = {
        "processors": processors,
        "sampler": sampler,
        "end_tokens": np.array(options.eos_token_id or [NO_TOKEN], np.int32),
        "stop_strings": stop_strings(options.stop_strings, tokenizer) if options.stop_strings else None,
    }
    if options.num_beams == 1 or most == 0:
        return RowSearch(**common, copies=options.num_return_sequences)
    return BeamSearch(
        **common,
        copies=options.num_beams,
        returned=options.num_return_sequences,
        early_stopping=options.early_stopping,
        length_penalty=_real(options.length_penalty),
        max_new_tokens=cast(jax.Array, np.int32(most)),
    )
