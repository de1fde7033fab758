"""Turns the arguments of `generate` into everything that the compiled programs need."""

import dataclasses
import numbers
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.generation.beams import BeamSearch
from jquant.generation.history import NO_TOKEN, History, namespace
from jquant.generation.inputs import Inputs, source_and_prompt
from jquant.generation.options import Options, resolve_options
from jquant.generation.processors import LogitsProcessor, build_processors
from jquant.generation.sampling import Sampler
from jquant.generation.search import Progress, RowSearch, Search
from jquant.generation.steps import Weights
from jquant.models import Output, Transformer
from jquant.models.io import StackInputs
from jquant.models.validation import check_length, is_traced
from jquant_kernels import BackendName

# Lower temperatures would be flushed to zero in float32.
_LOWEST_TEMPERATURE = 1e-30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """Attributes:
    given: `[B, T]`, the decoder's prompt as the result repeats it.
    prompts: the same with each row's `lengths[b]` tokens first, and then `NO_TOKEN`.
    is_traced: whether the caller is being traced, so that no value can be read.
    """

    weights: Weights
    spec: specs.ModelSpec
    backend: BackendName
    options: Options
    source: StackInputs | Output | None
    given: Any
    prompts: Any
    lengths: Any
    search: Search
    max_new_tokens: int
    is_traced: bool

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


def prepare(model: Transformer, arguments: Mapping[str, Any]) -> Request:
    spec = model.spec if isinstance(model, Transformer) else None
    if spec is None or spec.decoder is None or spec.vocabulary is None or not isinstance(spec.head, specs.LanguageHead):
        raise InputError(
            "generate needs a loaded model with a decoder and a language head, "
            "such as a ...ForCausalLM or ...ForConditionalGeneration checkpoint."
        )
    given = {name: value for name, value in arguments.items() if value is not None}
    inputs = cast(Inputs, {name: given.pop(name) for name in Inputs.__annotations__ if name in given})
    seed, key, custom = given.pop("seed", None), given.pop("key", None), given.pop("logits_processor", ())
    options = resolve_options(
        model.origin.generation_config, given, vocabulary=spec.vocabulary.size, has_prefix="decoder_input_ids" in inputs
    )
    source, prompt = source_and_prompt(model, inputs, options)
    assert prompt.ids is not None
    weights, xp, width = Weights.of(model), namespace(prompt), prompt.ids.shape[1]
    mask = xp.ones(prompt.ids.shape, bool) if prompt.mask is None else xp.asarray(prompt.mask)
    lengths = mask.sum(1, dtype=np.int32)
    longest = width if is_traced(lengths) else int(lengths.max())
    order = xp.argsort(~mask, axis=1, stable=True)[:, :longest]

    fewest, most = options.new_token_range(width)
    if spec.decoder.max_length is not None and not given.keys() & {"max_new_tokens", "max_length"}:
        asked = fewest if given.keys() & {"min_new_tokens", "min_length"} else 0
        most = min(most, max(spec.decoder.max_length - longest, asked, 1))
    check_length(spec.decoder, longest + most, f"The prompt of {longest} tokens with {most} new ones")

    processors = build_processors(options, custom, width=width, fewest=fewest, most=most)
    # Under `jit` this gives tracers even if every argument is a constant.
    search = jax.device_put(_search(options, processors, _random_key(seed, key), most))
    traced = is_traced(weights, source, prompt, search)
    if traced and options.samples and seed is None and key is None:
        raise InputError("Sampling under jit needs a `key` or `seed`.")
    return Request(
        weights=weights,
        spec=spec,
        backend=model.backend,
        options=options,
        source=source,
        given=prompt.ids,
        prompts=xp.take_along_axis(xp.where(mask, prompt.ids, NO_TOKEN), order, axis=1),
        lengths=lengths,
        search=search,
        max_new_tokens=most,
        is_traced=traced,
    )


def _random_key(seed: Any, key: Any) -> Any:
    """The key, or a seed from which the compiled loop makes one."""
    if key is not None:
        if seed is not None:
            raise InputError("Pass a seed or a key, not both.")
        is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if np.shape(key) != (() if is_typed else (2,)):
            raise InputError("key must be one key from `jax.random.key`; for a number, pass `seed`.")
        return key
    if seed is None or isinstance(seed, numbers.Integral):
        return np.uint32(secrets.randbits(32) if seed is None else int(seed) % 2**32)
    if not (isinstance(seed, jax.Array) and seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer)):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    return seed


def _search(options: Options, processors: Sequence[LogitsProcessor], key: Any, most: int) -> Search:
    def real(value: float) -> Any:
        return np.float32(value)

    common: dict[str, Any] = {
        "processors": processors,
        "end_tokens": np.array(options.eos_token_id or [NO_TOKEN], np.int32),
    }
    if options.num_beams > 1 and most > 0:
        return BeamSearch(
            **common,
            copies=options.num_beams,
            returned=options.num_return_sequences,
            early_stopping=options.early_stopping,
            length_penalty=real(options.length_penalty),
            max_new_tokens=cast(jax.Array, np.int32(most)),
        )
    sampler = Sampler(
        key=key,
        temperature=real(max(options.temperature, _LOWEST_TEMPERATURE)),
        top_k=options.top_k,
        top_p=real(options.top_p) if options.top_p < 1 else None,
        min_p=real(options.min_p) if options.min_p > 0 else None,
    )
    return RowSearch(**common, copies=options.num_return_sequences, sampler=sampler if options.samples else None)
