"""Times a model on evaluation inputs, after a first call that compiles."""

import dataclasses
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax

from jquant.evaluation.batches import Batch
from jquant.generation import generate
from jquant.models import Transformer

_REPEATS = 3
_PROMPT_TOKENS = 16
_NEW_TOKENS = 48


@dataclasses.dataclass(frozen=True, kw_only=True)
class Speed:
    """Tokens per second.

    Attributes:
        scoring: of a teacher-forced pass over one batch, with logits for every position.
        decoding: of greedy generation for one sequence, its short prompt included; None without a decoder.
    """

    scoring: float
    decoding: float | None


def measure_speed(model: Transformer, batch: Batch) -> Speed:
    inputs: Any = batch.inputs
    return Speed(
        scoring=batch.compared.size / _seconds(lambda: model(**inputs).logits),
        decoding=None if model.decoder is None else _decoding_speed(model, inputs),
    )


def _decoding_speed(model: Transformer, inputs: Any) -> float:
    assert model.spec.decoder is not None
    limit = model.spec.decoder.max_length or 2 * _NEW_TOKENS
    row = {name: values[:1] for name, values in inputs.items() if not name.startswith("decoder_")}
    prompt: dict[str, Any]
    if model.encoder is None:
        prompt = {"input_ids": row["input_ids"][:, : min(_PROMPT_TOKENS, limit // 2)]}
    else:
        prompt = {"encoder_outputs": model.encode(**row), "decoder_input_ids": inputs["decoder_input_ids"][:1, :1]}
    count = min(_NEW_TOKENS, limit // 2)
    prompt |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "num_beams": 1}
    return count / _seconds(lambda: generate(model, **prompt))


def _seconds(call: Callable[[], Any]) -> float:
    times = timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=1 + _REPEATS)
    return statistics.median(times[1:])
