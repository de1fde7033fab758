"""Turns a config's rotary and ALiBi settings into numbers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jquant import specs
from jquant.converters.settings import require
from jquant.errors import CheckpointError, UnsupportedModelError

_SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "su")


def rotary(parameters: Mapping[str, Any], dim: int, max_positions: int) -> specs.Rotary:
    """The rotation of `dim` features, from transformers' `rope_parameters`."""
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind not in _SCALINGS:
        raise UnsupportedModelError(f"The rope scaling {kind!r} is not supported. Supported: {', '.join(_SCALINGS)}.")
    if dim % 2:
        raise UnsupportedModelError(f"The config rotates {dim} features of each head; only even counts are supported.")
    require(parameters, short_mscale=None, long_mscale=None, mrope_section=None, llama_4_scaling_beta=None)
    base = parameters["rope_theta"]
    # In float32, as the models were trained: at position 8,000 the last bit is a visible angle.
    periods = np.float32(base) ** (np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim))
    frequencies, magnitude, long_context = 1 / periods, 1.0, None
    context = parameters.get("original_max_position_embeddings") or max_positions
    factor = parameters.get("factor") or max_positions / context
    if kind == "linear":
        frequencies /= factor
    elif kind == "dynamic":
        long_context = specs.GrowingBase(context=max_positions, factor=factor)
    elif kind == "llama3":
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        kept = np.clip((context * frequencies / (2 * math.pi) - low) / max(high - low, 1e-9), 0, 1)
        frequencies = kept * frequencies + (1 - kept) * frequencies / factor
    elif kind == "yarn":
        stretched = _yarn_ramp(parameters, dim, context)
        frequencies = (1 - stretched) * frequencies + stretched * frequencies / factor
        magnitude = parameters.get("attention_factor") or _yarn_magnitude(parameters, factor)
    elif kind in ("longrope", "su"):
        short, long = (np.asarray(parameters[f"{name}_factor"], np.float32) for name in ("short", "long"))
        if short.shape != periods.shape or long.shape != periods.shape:
            raise CheckpointError(f"short_factor and long_factor in config.json need {len(periods)} values each.")
        frequencies = 1 / (short * periods)
        long_frequencies = specs.LongFrequencies(context=context, frequencies=tuple((1 / (long * periods)).tolist()))
        magnitude = parameters.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), context))
        return specs.Rotary(frequencies=tuple(frequencies.tolist()), magnitude=magnitude, long_context=long_frequencies)
    return specs.Rotary(frequencies=tuple(frequencies.tolist()), magnitude=magnitude, long_context=long_context)


def _yarn_ramp(parameters: Mapping[str, Any], dim: int, context: int) -> np.ndarray:
    """From 0 for pairs that turn many times within the context to 1 for those that barely turn."""

    def pair_that_turns(times: float) -> float:
        return dim / 2 * math.log(context / (2 * math.pi * times), parameters["rope_theta"])

    first, last = pair_that_turns(parameters.get("beta_fast") or 32), pair_that_turns(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.clip((np.arange(dim // 2, dtype=np.float32) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(parameters: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return (1 + growth * parameters["mscale"]) / (1 + growth * parameters["mscale_all_dim"])
    return 1 + growth


def alibi(num_heads: int, *, steepest_exponent: float = 8) -> specs.Alibi:
    """Geometric slopes. Heads beyond a power of two take the slopes that fall between the others."""
    whole = 1 << (num_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(num_heads - whole))]
    return specs.Alibi(slopes=tuple(2 ** (-steepest_exponent * step / whole) for step in steps))
