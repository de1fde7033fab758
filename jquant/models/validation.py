"""Checks a caller's inputs and turns them into a stack's. Values are checked unless they are traced."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import specs
from jquant.cache import Cache
from jquant.errors import InputError
from jquant.models.io import HeadChoice, StackInputs

# A NumPy or JAX array, or nested lists.
type ArrayLike = Any


def is_traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def text_inputs(
    stack: specs.StackSpec,
    vocabulary: specs.Vocabulary | None,
    *,
    ids: ArrayLike | None,
    embeds: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    position_ids: ArrayLike | None = None,
    token_type_ids: ArrayLike | None = None,
    cache: Cache | None = None,
    prefix: str = "",
) -> StackInputs:
    """`prefix` is that of the arguments' names, such as "decoder_"."""
    frontend = stack.frontend
    assert isinstance(frontend, specs.Tokens) and vocabulary is not None
    vocabulary = frontend.vocabulary or vocabulary
    if (ids is None) == (embeds is None):
        raise InputError(f"Pass either {prefix}input_ids or {prefix}inputs_embeds.")
    if ids is not None:
        given = ids = _array(f"{prefix}input_ids", ids, ("batch", "length"), jnp.integer)
    else:
        given = embeds = _array(f"{prefix}inputs_embeds", embeds, ("batch", "length", vocabulary.width), jnp.floating)
    shape = given.shape[:2]
    if mask is not None:
        # transformers' mask also covers the tokens in the cache.
        mask = _mask(f"{prefix}attention_mask", mask if cache is None else _as_array(mask)[..., -shape[1] :], shape)
        if cache is None and not is_traced(mask) and not mask.any(1).all():
            raise InputError(f"Row {mask.any(1).argmin()} is empty: its {prefix}attention_mask is all zeros.")
    if ids is not None:
        ids = _indices(f"{prefix}input_ids", ids, shape, mask, vocabulary.size, "the vocabulary")
    if position_ids is not None:
        rows = None if frontend.positions is None else frontend.positions.size
        position_ids = _indices("position_ids", position_ids, shape, mask, rows, "the position table")
    if token_type_ids is not None:
        # Tokenizers hand zeros to models without token types.
        count = vocabulary.size if frontend.types_are_tokens else frontend.num_token_types or 1
        token_type_ids = _indices("token_type_ids", token_type_ids, shape, mask, count, "the model's token types")
    if cache is not None and cache.lengths.shape != shape[:1]:
        raise InputError(f"The cache holds {cache.lengths.shape[0]} sequences, but the input has {shape[0]}.")
    if not is_traced(mask, cache):
        lengths = (shape[1] if mask is None else mask.sum(1)) + (0 if cache is None else np.asarray(cache.lengths))
        if position_ids is None:
            check_length(stack, int(np.max(lengths)), "The input")
        if cache is not None and np.max(lengths) > cache.capacity:
            raise InputError(f"{np.max(lengths)} tokens do not fit a cache of {cache.capacity}; make a larger one.")
    return StackInputs(ids=ids, values=embeds, mask=mask, position_ids=position_ids, token_type_ids=token_type_ids)


def chosen_heads(decoder: specs.StackSpec | None, choice: bool | Iterable[Sequence[int]]) -> HeadChoice:
    """`output_cross_attentions`, checked and hashable."""
    if choice is False:
        return False
    branches = (branch for block in (decoder.blocks if decoder else ()) for branch in block.branches)
    counts = [branch.body.num_heads for branch in branches if isinstance(branch.body, specs.CrossAttention)]
    if not counts:
        raise InputError("Only encoder-decoder models take output_cross_attentions.")
    if choice is True:
        return True
    try:
        pairs = tuple((operator.index(layer), operator.index(head)) for layer, head in choice)
    except (TypeError, ValueError) as error:
        raise InputError(f"output_cross_attentions is {choice!r}; pass True or (layer, head) pairs.") from error
    for layer, head in pairs:
        if not (0 <= layer < len(counts) and 0 <= head < counts[layer]):
            raise InputError(
                f"output_cross_attentions names head {head} of layer {layer}, but the decoder has {len(counts)} "
                f"layers of {counts[0]} heads."
            )
    return pairs


def check_length(stack: specs.StackSpec, length: int, subject: str) -> None:
    if stack.max_length is not None and length > stack.max_length:
        raise InputError(
            f"{subject} has a length of {length} tokens, past the model's position table of {stack.max_length}. "
            "Use fewer tokens."
        )


def speech_inputs(
    frontend: specs.Frontend, features: ArrayLike | None, samples: ArrayLike | None, mask: ArrayLike | None
) -> StackInputs:
    name, values = ("input_values", samples) if isinstance(frontend, specs.Waveform) else ("input_features", features)
    if values is None:
        raise InputError(f"This model takes {name}.")
    axes: tuple[str | int, ...] = ("batch", "samples")
    if isinstance(frontend, specs.Spectrogram):
        axes, mask = ("batch", frontend.num_bands, 2 * frontend.frames), None
    elif isinstance(frontend, specs.Features):
        axes = ("batch", "frames", frontend.width)
    values = _array(name, values, axes, jnp.floating)
    shortest = values.shape[1]
    if mask is not None:
        mask = _mask("attention_mask", mask, values.shape[:2])
        if not is_traced(mask):
            if (mask[:, 1:] > mask[:, :-1]).any():
                raise InputError("attention_mask has padding before speech; pad audio on the right.")
            shortest = int(mask.sum(1).min())
    needed = 1
    for layer in reversed(frontend.layers if isinstance(frontend, specs.Waveform) else ()):
        needed = (needed - 1) * layer.stride + layer.size
    if shortest < needed:
        raise InputError(f"{name} has a row of length {shortest}; the model needs at least {needed}.")
    return StackInputs(values=values, mask=mask)


def _as_array(value: ArrayLike) -> Any:
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def _array(name: str, value: ArrayLike, axes: tuple[str | int, ...], kind: type) -> Any:
    try:
        array = _as_array(value)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length; pad them and pass an attention_mask.") from error
    if array.size == 0:
        raise InputError(f"{name} is empty (shape {array.shape}); the prompt needs at least one token.")
    if array.ndim != len(axes) or any(isinstance(a, int) and a != n for a, n in zip(axes, array.shape, strict=True)):
        raise InputError(f"{name} has shape {array.shape}; expected [{', '.join(map(str, axes))}].")
    if not jnp.issubdtype(array.dtype, kind):
        raise InputError(f"{name} has dtype {array.dtype}; expected {kind.__name__} values.")
    return array


def _mask(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Any:
    mask = _array(name, value, shape, jnp.generic)
    if not is_traced(mask) and not ((mask == 0) | (mask == 1)).all():
        raise InputError(f"{name} must hold only 1 for tokens and 0 for padding.")
    return mask != 0


def _indices(name: str, value: ArrayLike, shape: tuple[int, ...], mask: Any, size: int | None, table: str) -> Any:
    array = _as_array(value)
    if array.shape == (1, shape[1]):
        array = array.repeat(shape[0], axis=0)
    array = _array(name, array, shape, jnp.integer)
    if not is_traced(array, mask):
        used = array if mask is None else array[mask]
        outside = used[(used < 0) | (used >= (size or np.iinfo(np.int32).max))]
        if outside.size:
            limits = f" (0 to {size - 1})" if size else ""
            raise InputError(f"{name} holds {outside[0]}, which is outside {table}{limits}.")
    return array.astype(np.int32)
