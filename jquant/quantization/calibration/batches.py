"""Turns a caller's calibration data into batches that are ready to flow."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jquant.errors import InputError
from jquant.models import Transformer
from jquant.models.io import StackInputs
from jquant.models.validation import text_inputs
from jquant.quantization.calibration.steps import Flow

# Enough for matmuls to run at full speed, and few enough for a stage's temporaries to stay small.
_TOKENS_AT_ONCE = 2048
_DECODER_INPUTS = {"decoder_input_ids": "ids", "decoder_inputs_embeds": "embeds", "decoder_attention_mask": "mask"}
_EXPECTED = "Pass token ids [samples, tokens], or batches of the model's inputs; `read_calibration` reads a text file."


def flows(model: nnx.Module, data: Any) -> list[Flow]:
    found = []
    for args, kwargs in _calls(data):
        if isinstance(model, Transformer):
            found += [Flow(inputs=inputs) for inputs in _slices(_stack_inputs(model, args, kwargs))]
        else:
            found.append(Flow(inputs={"args": args, "kwargs": kwargs}))
    if not found:
        raise InputError(f"The calibration data is empty. {_EXPECTED}")
    return found


def _calls(data: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The positional and named arguments of each batch."""
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise InputError(f"The calibration data is a {type(data).__name__}. {_EXPECTED}")
    batches: list[Any] = [data] if isinstance(data, Mapping) or hasattr(data, "shape") else list(data)
    if batches and all(isinstance(row, list) and row and isinstance(row[0], int) for row in batches):
        batches = [[row] for row in batches] if len(set(map(len, batches))) > 1 else [batches]
    for batch in batches:
        if isinstance(batch, Mapping):
            yield (), {name: _array(value) for name, value in batch.items() if value is not None}
        else:
            yield tuple(map(_array, batch if isinstance(batch, tuple) else (batch,))), {}


def _array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(
            "The rows of a calibration batch differ in length; pad them and add an attention_mask."
        ) from error
    if array.dtype.kind in "OSU":
        raise InputError(f"The calibration data holds {value!r:.40}, which is no array of numbers. {_EXPECTED}")
    return array


def _stack_inputs(model: Transformer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, StackInputs]:
    spec = model.spec
    has_both = spec.encoder is not None and spec.decoder is not None
    target = {name: kwargs.pop(key) for key, name in _DECODER_INPUTS.items() if has_both and key in kwargs}
    try:
        inspect.signature(model.check_inputs).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"A calibration batch does not fit the model's inputs: {error}.") from error
    first = _padding_last(model.check_inputs(*args, **kwargs))
    if spec.encoder is None or spec.decoder is None:
        return {"encoder" if spec.decoder is None else "decoder": first}
    if not target:
        if first.ids is None:
            raise InputError("Calibration batches for this model need decoder_input_ids, such as the transcripts'.")
        # Without targets the decoder reads the source behind its start token, as when it is taught to copy.
        ids, start = np.roll(first.ids, 1, axis=1), model.origin.generation_config.get("decoder_start_token_id")
        ids[:, 0] = start if isinstance(start, int) else spec.decoder_start_id or 0
        target = {"ids": ids, "mask": first.mask}
    second = text_inputs(spec.decoder, spec.vocabulary, **{"ids": None} | target, prefix="decoder_")
    if len({len(leaf) for leaf in jax.tree.leaves((first, second))}) > 1:
        raise InputError(
            "The encoder's and the decoder's inputs of a calibration batch differ in their number of rows."
        )
    return {"encoder": first, "decoder": _padding_last(second)}


def _padding_last(inputs: StackInputs) -> StackInputs:
    if inputs.mask is None:
        return inputs
    rows, order = np.arange(len(inputs.mask))[:, None], np.argsort(~inputs.mask, axis=1, kind="stable")
    return jax.tree.map(lambda leaf: leaf[rows, order], inputs)


def _slices(inputs: dict[str, StackInputs]) -> Iterator[dict[str, StackInputs]]:
    first = jax.tree.leaves(inputs)[0]
    most = max(1, _TOKENS_AT_ONCE // max(leaf.shape[1] for leaf in jax.tree.leaves(inputs)))
    # Slices of one size share their compiled programs.
    rows = max(count for count in range(1, most + 1) if len(first) % count == 0)
    for start in range(0, len(first), rows):
        yield jax.tree.map(lambda leaf, start=start: leaf[start : start + rows], inputs)
