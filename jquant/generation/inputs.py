"""Checks what a caller hands to `generate`, and works out the decoder's prompt."""

from collections.abc import Mapping
from typing import Any, TypedDict

import jax
import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.generation.history import namespace
from jquant.generation.options import Options
from jquant.models import Output, Transformer
from jquant.models.io import StackInputs
from jquant.models.validation import ArrayLike, is_traced, text_inputs


class Inputs(TypedDict, total=False):
    input_ids: ArrayLike
    attention_mask: ArrayLike
    input_features: ArrayLike
    encoder_outputs: Output
    decoder_input_ids: ArrayLike
    decoder_attention_mask: ArrayLike


def one_prompt(prompt: Any) -> dict[str, Any]:
    """`generate`'s arguments for an item of a queue, whose inputs have no batch axis and no padding without a mask."""
    items = prompt.items() if isinstance(prompt, Mapping) else [("input_ids", prompt)]
    arguments = {name: value for name, value in items if value is not None}
    for name in arguments.keys() & Inputs.__annotations__.keys() - {"encoder_outputs"}:
        try:
            array = np.asarray(arguments[name])
        except ValueError as error:
            raise InputError(f"{name} has rows of different lengths; give one prompt's, with no batch axis.") from error
        if array.ndim != (2 if name == "input_features" else 1):
            raise InputError(f"{name} has shape {array.shape}; give one prompt's, with no batch axis, and not text.")
        arguments[name] = array[None]
    if "input_ids" in arguments:
        arguments.setdefault("attention_mask", np.ones(arguments["input_ids"].shape, bool))
    if isinstance(encoded := arguments.get("encoder_outputs"), Output) and len(encoded.attention_mask) != 1:
        raise InputError(f"encoder_outputs has {len(encoded.attention_mask)} rows; encode each prompt alone.")
    return arguments


def source_and_prompt(
    model: Transformer, inputs: Inputs, options: Options
) -> tuple[StackInputs | Output | None, StackInputs]:
    """The encoder's input or output, if the model has an encoder, and the tokens that the decoder continues."""
    if model.spec.encoder is None:
        if extra := [name for name in inputs if name not in ("input_ids", "attention_mask")]:
            raise InputError(f"Only encoder-decoder models take {', '.join(extra)}; pass input_ids.")
        return None, _with_inferred_mask(_first_inputs(model, inputs), options)
    source = _encoded(model.spec.encoder, inputs) if "encoder_outputs" in inputs else _first_inputs(model, inputs)
    return source, _prefix(model.spec, inputs, options, batch=len(jax.tree.leaves(source)[0]))


def _first_inputs(model: Transformer, inputs: Inputs) -> StackInputs:
    if "input_ids" not in inputs and "input_features" not in inputs:
        raise InputError("generate needs input_ids, or input_features for a speech model.")
    return model.check_inputs(
        inputs.get("input_ids"), inputs.get("attention_mask"), input_features=inputs.get("input_features")
    )


def _with_inferred_mask(prompt: Any, options: Options) -> StackInputs:
    """As in transformers, a padding id that is no end token marks padding even without a mask."""
    if prompt.mask is not None or options.pad_token_id in (None, *options.eos_token_id):
        return prompt
    is_token = prompt.ids != options.pad_token_id
    return StackInputs(ids=prompt.ids, mask=is_token | ~is_token.any(1, keepdims=True))


def _encoded(encoder: specs.StackSpec, inputs: Inputs) -> Output:
    encoded = inputs["encoder_outputs"]
    if not isinstance(encoded, Output) or encoded.last_hidden_state.shape[-1] != encoder.output_width:
        raise InputError("encoder_outputs must be the result of this model's `encode`.")
    mask: Any = encoded.attention_mask
    if "attention_mask" in inputs and isinstance(encoder.frontend, specs.Tokens):
        given = namespace(inputs["attention_mask"]).asarray(inputs["attention_mask"]) != 0
        if given.shape != mask.shape:
            raise InputError(f"attention_mask has shape {given.shape}, but encoder_outputs has {mask.shape}.")
        mask = given
    return Output(last_hidden_state=encoded.last_hidden_state, attention_mask=mask)


def _prefix(spec: specs.ModelSpec, inputs: Inputs, options: Options, batch: int) -> StackInputs:
    decoder, start = spec.decoder, options.decoder_start_token_id
    assert decoder is not None and spec.encoder is not None

    def checked(ids: ArrayLike, mask: ArrayLike | None) -> Any:
        return text_inputs(decoder, spec.vocabulary, ids=ids, mask=mask, prefix="decoder_")

    if "decoder_input_ids" not in inputs:
        if start is None:
            raise InputError("The checkpoint names no start token; pass decoder_start_token_id or decoder_input_ids.")
        return checked(np.full((batch, 1), start), inputs.get("decoder_attention_mask"))
    prefix = checked(inputs["decoder_input_ids"], inputs.get("decoder_attention_mask"))
    if len(prefix.ids) != batch:
        raise InputError(f"The encoder's input has {batch} rows, but decoder_input_ids has {len(prefix.ids)}.")
    # A speech model's prefix may begin with earlier text, and a traced one cannot be read.
    if start is None or not isinstance(spec.encoder.frontend, specs.Tokens) or is_traced(prefix):
        return prefix
    mask = np.ones(prefix.ids.shape, bool) if prefix.mask is None else prefix.mask
    if (prefix.ids[np.arange(batch), mask.argmax(1)] == start).any():
        return prefix
    return checked(np.insert(prefix.ids, 0, start, axis=1), np.insert(mask, 0, True, axis=1))
