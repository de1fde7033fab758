"""`generate` and `stream`: checks a request, then drives the compiled programs from the host."""

import dataclasses
import secrets
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import specs
from jquant.cache import Cache
from jquant.errors import InputError
from jquant.generation import buckets, steps
from jquant.generation.options import Options, resolve_options
from jquant.models import Transformer
from jquant.models.validation import ArrayLike, check_length, is_traced

_STEPS_PER_CALL = 32
_FIXED_STEPS_PER_CALL = 8
_END_TOKEN_SLOTS = 4
# The cache starts with room for this many new tokens and grows, so a generous limit costs no memory.
_RESERVED_TOKENS = 512


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Generated:
    """`sequences` `[B, T + N]` is the prompt as it was given, then the new tokens. Padding follows an end token."""

    sequences: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Request:
    """`prompts` `[B, T]` has each row's `lengths[b]` tokens first."""

    model: Transformer
    given: Any
    prompts: Any
    lengths: Any
    picking: steps.Picking
    max_new_tokens: int


def generate(
    model: Transformer,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    seed: int | None = None,
    key: jax.Array | None = None,
    **options: Any,
) -> Generated:
    """Continues each row of `input_ids`, which may be padded on either side.

    Options have transformers' names, and the checkpoint's generation config gives their defaults. Sampling is
    repeatable with a `seed` or `key`. Under `jax.jit` the result always has `max_new_tokens` new columns.
    """
    request = _prepare(model, input_ids, attention_mask, seed, key, options)
    if is_traced(model, request.prompts, request.lengths, request.picking):
        return Generated(jnp.concatenate([request.given, _generate_traced(request)], axis=1))
    return Generated(jax.device_put(np.concatenate([request.given, *_chunks(request, _STEPS_PER_CALL)], axis=1)))


def stream(
    model: Transformer,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    seed: int | None = None,
    key: jax.Array | None = None,
    **options: Any,
) -> Iterator[np.ndarray]:
    """Yields the new tokens of `generate` as they come, a few columns `[B, n]` at a time."""
    return _chunks(_prepare(model, input_ids, attention_mask, seed, key, options), 4)


def _prepare(
    model: Transformer,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None,
    seed: int | None,
    key: jax.Array | None,
    given_options: dict[str, Any],
) -> _Request:
    spec = model.spec
    if spec.decoder is None or spec.encoder is not None or not isinstance(spec.head, specs.LanguageHead):
        raise InputError("generate needs a decoder with a language head, such as a ...ForCausalLM checkpoint.")
    options = resolve_options(model.origin.generation_config, given_options)
    inputs = model.check_inputs(input_ids, attention_mask)
    assert inputs.ids is not None
    traced = is_traced(model, inputs, key, seed)
    xp: Any = jnp if traced else np
    mask = xp.ones(inputs.ids.shape, bool) if inputs.mask is None else xp.asarray(inputs.mask)
    lengths = mask.sum(1, dtype=np.int32)
    fewest, most = options.new_token_range(mask.shape[1])
    longest = mask.shape[1] if traced else int(lengths.max())
    check_length(spec.decoder, longest + most, f"The prompt of {longest} tokens with {most} new ones")
    if options.samples and seed is None and key is None and traced:
        raise InputError("Sampling under jit needs a `key` or `seed`.")
    return _Request(
        model=model.anonymous(),
        given=inputs.ids,
        prompts=xp.take_along_axis(inputs.ids, xp.argsort(~mask, axis=1, stable=True), axis=1),
        lengths=lengths,
        picking=_picking(options, fewest, seed, key),
        max_new_tokens=most,
    )


def _picking(options: Options, min_new_tokens: int, seed: int | None, key: jax.Array | None) -> steps.Picking:
    if seed is not None and key is not None:
        raise InputError("Pass a seed or a key, not both.")
    if key is None:
        key = jax.random.key(secrets.randbits(31) if seed is None else seed)
    ends = options.eos_token_id
    return steps.Picking(
        top_k=options.top_k if options.samples else None,
        key=key,
        temperature=jnp.float32(options.temperature),
        top_p=jnp.float32(options.top_p),
        min_new_tokens=jnp.int32(min_new_tokens),
        end_tokens=jax.device_put(np.array([*ends, *[-1] * (_END_TOKEN_SLOTS - len(ends))], np.int32)),
        pad_token=jnp.int32(options.padding),
    )


def _start(request: _Request) -> steps.Progress:
    """Decoding starts from each prompt's last token, so prefill needs no logits and no ragged last position."""
    rows = np.arange(len(request.prompts))
    last = request.prompts[rows, request.lengths - 1]
    return steps.Progress(last=jnp.asarray(last), finished=jnp.zeros(len(rows), bool), step=jnp.int32(0))


def _generate_traced(request: _Request) -> jax.Array:
    model, (batch, width), most = request.model, request.prompts.shape, request.max_new_tokens
    if most == 0:
        return request.prompts[:, :0]
    cache = steps.prefill(
        model, model.init_cache(batch, width + most), request.prompts, request.lengths - 1, request.lengths
    )
    return steps.decode(model, cache, _start(request), request.picking, jnp.int32(most), size=most, fixed=False)[2]


def _prefill(model: Transformer, prompts: np.ndarray, lengths: np.ndarray, capacity: int) -> Cache:
    """A cache with all but the last token of each prompt."""
    cache, longest = model.init_cache(len(prompts), capacity), int(lengths.max()) - 1
    size = buckets.prefill_chunk(longest, len(prompts), model.backend)
    prompts = np.pad(prompts, ((0, 0), (0, size)))
    for start in range(0, longest, size):
        counts = np.clip(lengths - 1 - start, 0, size)
        cache = steps.prefill(model, cache, prompts[:, start : start + size], counts, lengths)
    return cache


def _chunks(request: _Request, steps_per_call: int) -> Iterator[np.ndarray]:
    model, most = request.model, request.max_new_tokens
    fixed = buckets.is_accelerator(model.backend)
    size = _FIXED_STEPS_PER_CALL if fixed else _STEPS_PER_CALL
    longest = int(request.lengths.max())
    capacity = buckets.cache_capacity(longest + min(most, _RESERVED_TOKENS))
    cache, progress, done = _prefill(model, request.prompts, request.lengths, capacity), _start(request), 0
    while done < most:
        count = min(size if fixed else steps_per_call, most - done)
        if longest + done + count > cache.capacity:
            cache = cache.grown(buckets.cache_capacity(longest + done + count))
        cache, progress, tokens = steps.decode(
            model, cache, progress, request.picking, np.int32(count), size=size, fixed=fixed
        )
        before, done = done, int(progress.step)
        yield np.asarray(tokens)[:, : done - before]
        if np.asarray(progress.finished).all():
            return
