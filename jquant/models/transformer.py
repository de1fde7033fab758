"""The model that `jquant.load` returns."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jquant import programs, specs
from jquant.cache import Cache
from jquant.errors import InputError
from jquant.models.heads import apply_head, build_head
from jquant.models.io import HeadChoice, Output, StackInputs
from jquant.models.memory import with_memory
from jquant.models.origin import Origin
from jquant.models.stack import Stack
from jquant.models.validation import ArrayLike, chosen_heads, is_traced, speech_inputs, text_inputs
from jquant.nn.attention import SelfAttention
from jquant.nn.dense import Embed
from jquant.nn.layer import Role
from jquant.nn.placement import Placement, on_mesh
from jquant_kernels import BackendName

_CACHE_DTYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "int8")))


class Transformer(nnx.Module):
    """An encoder, a decoder or both, and a head. Its weights are placeholders until a loader assigns them.

    Arguments and results have transformers' names. Padding may stand anywhere: positions count only real tokens, so a
    padded row gives what it gives alone, and the results at its padding mean nothing.
    """

    placement: Placement | None = None

    def __init__(
        self, spec: specs.ModelSpec, *, dtype: DTypeLike, backend: BackendName, origin: Origin | None = None
    ) -> None:
        self.spec, self.dtype, self.backend, self.origin = spec, np.dtype(dtype), backend, origin or Origin()
        vocabulary, last = spec.vocabulary, spec.decoder or spec.encoder
        assert last is not None
        tied = isinstance(spec.head, specs.LanguageHead) and spec.head.tied
        role: Role = "head" if tied else "embedding"
        self.embedding = None if vocabulary is None else Embed(vocabulary.size, vocabulary.width, role=role)
        self.encoder = None if spec.encoder is None else Stack(spec.encoder, vocabulary)
        self.decoder = None if spec.decoder is None else Stack(spec.decoder, vocabulary)
        self.head = None if spec.head is None else build_head(spec.head, last.output_width, vocabulary)

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The devices that the model is spread over, if it was given a mesh."""
        return None if self.placement is None else self.placement.mesh

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        decoder_input_ids: ArrayLike | None = None,
        decoder_inputs_embeds: ArrayLike | None = None,
        decoder_attention_mask: ArrayLike | None = None,
        encoder_outputs: Output | None = None,
        past_key_values: Cache | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool = False,
        output_cross_attentions: bool | Iterable[Sequence[int]] = False,
        **inputs: ArrayLike | None,
    ) -> Output:
        """Runs the model, compiled once for each shape of input.

        Args:
            encoder_outputs: the result of `encode`, in place of the encoder's inputs.
            past_key_values: a cache from `init_cache` or from the last call. The inputs are then only the new tokens.
            logits_to_keep: a language head computes only this many last positions; 0 means all.
            output_cross_attentions: True for the weights of all heads, or the (layer, head) pairs to compute.
            inputs: the other inputs of the first stack, which `check_inputs` lists.
        """
        spec, cache = self.spec, past_key_values
        has_both = spec.encoder is not None and spec.decoder is not None
        for_decoder = (decoder_input_ids, decoder_inputs_embeds, decoder_attention_mask, encoder_outputs)
        if not has_both and any(value is not None for value in for_decoder):
            raise InputError("Only encoder-decoder models take encoder_outputs and the arguments named decoder_*.")
        if not isinstance(cache, Cache | None):
            raise InputError("past_key_values must come from `model.init_cache` or from the model's last call.")
        if not isinstance(logits_to_keep, int) or logits_to_keep < 0:
            raise InputError(f"logits_to_keep is {logits_to_keep!r}; pass a count of positions, or 0 for all.")
        _check_encoded(encoder_outputs)
        if cache is not None and spec.decoder is None:
            raise InputError("An encoder takes no past_key_values.")
        first = None
        if not has_both or (encoder_outputs is None and cache is None):
            first = self.check_inputs(input_ids, attention_mask, **inputs, cache=cache)
        elif inputs:
            inspect.signature(self.check_inputs).bind(**inputs, cache=cache)
        last = first
        if spec.encoder is not None and spec.decoder is not None:
            decoder_inputs = functools.partial(text_inputs, spec.decoder, spec.vocabulary)
            no_target = decoder_input_ids is None and decoder_inputs_embeds is None
            if no_target and spec.decoder_start_id is not None and input_ids is not None and cache is None:
                last = decoder_inputs(ids=input_ids, mask=attention_mask)
                last = dataclasses.replace(last, shift_behind=spec.decoder_start_id)
            else:
                ids, embeds, mask = for_decoder[:3]
                last = decoder_inputs(ids=ids, embeds=embeds, mask=mask, cache=cache, prefix="decoder_")
            _check_same_batch(first or encoder_outputs, last)
        assert last is not None
        self._check_pooled_token(last)
        return _run(
            self.anonymous(),
            first if has_both else None,
            last,
            encoder_outputs,
            cache,
            logits_to_keep,
            output_hidden_states,
            chosen_heads(spec.decoder, output_cross_attentions),
        )

    def encode(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        output_hidden_states: bool = False,
        **inputs: ArrayLike,
    ) -> Output:
        """Runs the encoder alone, on the inputs that `__call__` takes for it."""
        if self.encoder is None:
            raise InputError("This model has no encoder; call it directly.")
        return _encode(self.anonymous(), self.check_inputs(input_ids, attention_mask, **inputs), output_hidden_states)

    def init_cache(
        self, batch_size: int, capacity: int, *, encoder_outputs: Output | None = None, dtype: DTypeLike | None = None
    ) -> Cache:
        """An empty cache for `capacity` tokens a sequence. `dtype` may be a float dtype or int8.

        The default is the model's dtype, or float16 for a quantized float32 model, whose weights are far coarser.
        """
        if self.decoder is None:
            raise InputError("An encoder has no cache.")
        if (encoder_outputs is None) != (self.encoder is None):
            raise InputError("Pass encoder_outputs, from `model.encode`, for encoder-decoder models and no others.")
        if batch_size < 1 or capacity < 1:
            raise InputError(f"A cache needs a positive batch size and capacity, not {batch_size} and {capacity}.")
        _check_encoded(encoder_outputs)
        if dtype is None:
            quantized = any(a.qkv.is_quantized for a in self.decoder.bodies(SelfAttention))
            dtype = jnp.float16 if quantized and self.dtype == jnp.float32 else self.dtype
        if dtype not in _CACHE_DTYPES:
            raise InputError(f"A cache's dtype is one of {', '.join(map(str, _CACHE_DTYPES))}, not {dtype!r}.")
        if encoder_outputs is not None and (rows := len(encoder_outputs.attention_mask)) != batch_size:
            raise InputError(f"encoder_outputs has {rows} rows, but batch_size is {batch_size}.")
        return _init_cache(self.anonymous(), encoder_outputs, batch_size, capacity, np.dtype(dtype))

    def check_inputs(
        self,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        *,
        inputs_embeds: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
        input_features: ArrayLike | None = None,
        input_values: ArrayLike | None = None,
        cache: Cache | None = None,
    ) -> StackInputs:
        """The checked inputs of the model's first stack."""
        stack = self.spec.encoder or self.spec.decoder
        assert stack is not None
        if not isinstance(stack.frontend, specs.Tokens):
            if any(value is not None for value in (input_ids, inputs_embeds, position_ids, token_type_ids)):
                raise InputError("A speech model takes input_features or input_values, by name, and no token inputs.")
            return speech_inputs(stack.frontend, input_features, input_values, attention_mask)
        if input_features is not None or input_values is not None:
            raise InputError("A text model takes input_ids, not input_features or input_values.")
        if stack is self.spec.encoder and stack.frontend.num_token_types is None:
            # A tokenizer marks the second text of a pair even for an encoder that was trained without such marks.
            token_type_ids = None
        return text_inputs(
            stack,
            self.spec.vocabulary,
            ids=input_ids,
            embeds=inputs_embeds,
            mask=attention_mask,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            cache=cache,
        )

    @on_mesh
    def run(
        self,
        inputs: StackInputs,
        *,
        encoded: Output | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
        output_hidden_states: bool = False,
        output_cross_attentions: HeadChoice = False,
    ) -> Output:
        """The last stack and the head on checked inputs, for use inside a compiled function."""
        stack = self.decoder or self.encoder
        assert stack is not None
        output = stack(
            inputs,
            self.embedding,
            self.dtype,
            self.backend,
            cache=cache,
            encoded=encoded,
            output_hidden_states=output_hidden_states,
            output_cross_attentions=output_cross_attentions,
        )
        if self.head is None or self.spec.head is None:
            return output
        return apply_head(self.spec.head, self.head, output, self.embedding, inputs.ids, logits_to_keep)

    def anonymous(self) -> Self:
        """The model without its origin, so that models of one shape share their compiled programs."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), origin=Origin())
        return twin

    @on_mesh
    def _with_buffers(self, rows: Cache, encoded: Output | None, capacity: int, dtype: np.dtype) -> Cache:
        """An empty cache for as many sequences as `rows` has."""
        assert self.decoder is not None
        cache = self.decoder.empty_cache(len(rows.lengths), capacity, dtype)
        return cache if encoded is None else with_memory(cache, self.decoder, encoded, self.dtype, dtype, self.backend)

    def _check_pooled_token(self, inputs: StackInputs) -> None:
        match self.spec.head:
            case specs.Classifier(pooling=specs.LastOccurrence(token_id=token_id)):
                if inputs.ids is None or not (is_traced(inputs.ids) or (inputs.ids == token_id).any(1).all()):
                    raise InputError(f"This classifier reads the end token: every row of ids must hold {token_id}.")


def _check_encoded(encoded: object) -> None:
    if not isinstance(encoded, Output | None):
        raise InputError(f"encoder_outputs is a {type(encoded).__name__}; pass the result of `model.encode`.")


def _check_same_batch(source: StackInputs | Output | None, target: StackInputs) -> None:
    sizes = [leaf.shape[0] for leaf in jax.tree.leaves((source, target))]
    if sizes[0] != sizes[-1]:
        raise InputError(f"The encoder's input has {sizes[0]} rows, but the decoder's has {sizes[-1]}.")


@functools.partial(programs.jit, static_argnums=2)
def _encode(model: Transformer, inputs: StackInputs, output_hidden_states: bool) -> Output:
    assert model.encoder is not None
    return model.encoder(inputs, model.embedding, model.dtype, model.backend, output_hidden_states=output_hidden_states)


@functools.partial(programs.jit, static_argnums=(5, 6, 7))
def _run(
    model: Transformer,
    source: StackInputs | None,
    inputs: StackInputs,
    encoded: Output | None,
    cache: Cache | None,
    logits_to_keep: int,
    output_hidden_states: bool,
    output_cross_attentions: HeadChoice,
) -> Output:
    if source is not None:
        encoded = _encode(model, source, output_hidden_states)
    output = model.run(
        inputs,
        encoded=encoded,
        cache=cache,
        logits_to_keep=logits_to_keep,
        output_hidden_states=output_hidden_states,
        output_cross_attentions=output_cross_attentions,
    )
    if encoded is None:
        return output
    return dataclasses.replace(
        output,
        hidden_states=None,
        decoder_hidden_states=output.hidden_states,
        encoder_hidden_states=encoded.hidden_states,
        encoder_last_hidden_state=encoded.last_hidden_state,
    )


@functools.partial(programs.jit, static_argnums=(2, 3, 4))
def _init_cache(model: Transformer, encoded: Output | None, batch: int, capacity: int, dtype: np.dtype) -> Cache:
    return model._with_buffers(Cache(layers={}, lengths=jnp.zeros(batch, jnp.int32)), encoded, capacity, dtype)
