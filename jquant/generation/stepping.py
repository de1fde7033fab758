"""`prefill` and `decode_step`: the two pure functions from which a caller builds a decode loop of their own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant import programs, specs
from jquant.cache import Cache
from jquant.errors import InputError
from jquant.generation import buckets
from jquant.generation.history import namespace
from jquant.models import Transformer
from jquant.models.io import StackInputs
from jquant.models.validation import ArrayLike, is_traced, text_inputs
from jquant.nn.padding import length_mask, reorder, tokens_first


def prefill(
    model: Transformer,
    cache: Cache,
    input_ids: ArrayLike,
    attention_mask: ArrayLike | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[jax.Array, Cache]:
    """Adds `input_ids` `[B, T]` to the cache. Returns the logits `[B, V]` after each row's last token, and the cache.

    Args:
        cache: from `model.init_cache` or from an earlier call. It holds the encoder's output, if there is one.
        attention_mask: padding may stand anywhere. A row without tokens is left as it is, and its logits mean nothing.
        chunk_size: how many columns run at once, which bounds the memory of a long prompt.
    """
    decoder = language_decoder(model, "Decoding")
    if not isinstance(cache, Cache):
        raise InputError(f"cache is a {type(cache).__name__}; pass the result of `model.init_cache` or of a last call.")
    if chunk_size is not None and (not isinstance(chunk_size, int) or chunk_size < 1):
        raise InputError(f"chunk_size must be a whole number of 1 or more, not {chunk_size!r}.")
    inputs: Any = text_inputs(decoder, model.spec.vocabulary, ids=input_ids, mask=attention_mask, cache=cache)
    ids, (batch, width) = inputs.ids, inputs.ids.shape
    mask = np.ones(ids.shape, bool) if inputs.mask is None else inputs.mask
    if width > 1 and not is_traced(ids, mask):
        # Each width compiles a program.
        ids, mask = (np.pad(rows, ((0, 0), (0, buckets.source_length(width) - width))) for rows in (ids, mask))
    size = chunk_size or buckets.prefill_chunk(ids.shape[1], batch, model.backend)
    return _prefill(model.anonymous(), cache, ids, mask, size=min(size, ids.shape[1]))


def decode_step(
    model: Transformer, cache: Cache, tokens: ArrayLike, active: ArrayLike | None = None
) -> tuple[jax.Array, Cache]:
    """Adds one token `[B]` to each row of the cache. Returns the logits `[B, V]` of the next one, and the cache.

    Args:
        active: `[B]` booleans. The other rows are left as they are, and their logits mean nothing.
    """

    def column(name: str, values: ArrayLike) -> Any:
        try:
            values = namespace(values).asarray(values)
        except ValueError as error:
            raise InputError(f"{name} must have one value for each row. For several tokens, call prefill.") from error
        if values.ndim != 1:
            raise InputError(f"{name} has shape {values.shape}; expected [batch]. For several tokens, call prefill.")
        return values[:, None]

    return prefill(model, cache, column("tokens", tokens), None if active is None else column("active", active))


def language_decoder(model: Transformer, purpose: str) -> specs.StackSpec:
    spec = model.spec if isinstance(model, Transformer) else None
    if spec is None or spec.decoder is None or not isinstance(spec.head, specs.LanguageHead):
        raise InputError(
            f"{purpose} needs a loaded model with a decoder and a language head, "
            "such as a ...ForCausalLM or ...ForConditionalGeneration checkpoint."
        )
    return spec.decoder


def read_chunk(
    model: Transformer, cache: Cache, ids: jax.Array, counts: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, Cache]:
    """The final states `[B, T, D]` of `ids`, whose first `counts[b]` are part of a sequence of `lengths[b]` tokens."""
    output = model.run(StackInputs(ids=ids, mask=length_mask(counts, ids.shape[1]), lengths=lengths), cache=cache)
    assert output.past_key_values is not None
    return output.last_hidden_state, output.past_key_values


def logits_of(model: Any, states: jax.Array) -> jax.Array:
    return model.head(states, model.embedding)


@functools.partial(programs.jit, static_argnames="size")
def _prefill(model: Transformer, cache: Cache, ids: jax.Array, mask: Any, size: int) -> tuple[jax.Array, Cache]:
    assert model.spec.decoder is not None
    counts, (batch, width) = mask.sum(1, dtype=jnp.int32), ids.shape
    ids, lengths = jnp.pad(reorder(ids, tokens_first(mask)), ((0, 0), (0, -width % size))), cache.lengths + counts

    def read(index: Any, state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        last, cache = state
        present = jnp.clip(counts - index * size, 0, size)
        states, cache = read_chunk(model, cache, lax.dynamic_slice_in_dim(ids, index * size, size, 1), present, lengths)
        return jnp.where(present[:, None] > 0, states[np.arange(batch), present - 1], last), cache

    state = jnp.zeros((batch, model.spec.decoder.output_width), model.dtype), cache
    # Chunks that hold only padding are not run.
    last, cache = read(0, state) if width == size else lax.fori_loop(0, -(-counts.max() // size), read, state)
    return logits_of(model, last), cache
