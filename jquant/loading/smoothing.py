"""SmoothQuant from a file of activation ranges: moves outliers from a norm's output into the matrices that read it."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from jquant.checkpoints.files import Files
from jquant.checkpoints.linear import Linear
from jquant.checkpoints.shards import open_file
from jquant.checkpoints.source import Source
from jquant.converters import FAMILIES
from jquant.converters.rules import Rule, evaluate, source_names
from jquant.errors import CheckpointError, SchemeError
from jquant.loading.conversion import Adjustment, checked_rules
from jquant.loading.opening import Location, Opened
from jquant.models import Transformer
from jquant.nn.layer import layers
from jquant.nn.wiring import norm_readers, smoothing_factors


def smoothing(file: Location | None, model: Transformer, opened: Opened) -> dict[str, Adjustment]:
    """The change to each layer. The file maps the checkpoint's layer names to the largest magnitude of each input."""
    if file is None:
        return {}
    scales_file, targets = Path(file).expanduser(), dict(layers(model))
    if opened.rules is None or opened.origin.family is None:
        raise SchemeError("Activation scales name the layers of the original checkpoint; convert that one.")
    if not scales_file.is_file():
        raise CheckpointError(f"There is no file {scales_file} of activation scales.")
    path = Files.locate(scales_file.parent).require(scales_file.name)
    ranges = Source(open_file(path), FAMILIES[opened.origin.family].prefixes)
    rules, readers = checked_rules(targets, opened), norm_readers(opened.spec)
    if not readers:
        raise SchemeError(
            "Smoothing is exact only for pre-norm blocks, and in this model each norm's output also goes into the "
            "residual sum. Convert it without activation scales."
        )
    adjustments: dict[str, Adjustment] = {}
    for norm, matrices in readers.items():
        factors = _factors([rules[matrix] for matrix in matrices], targets[norm].weight_shape, ranges, opened.source)
        adjustments[norm] = functools.partial(_divided, factors)
        adjustments |= dict.fromkeys(matrices, functools.partial(_multiplied, factors))
    return adjustments


def _factors(rules: list[Rule], shape: tuple[int, ...], ranges: Source, source: Source) -> np.ndarray:
    names = [name.removesuffix(".weight") for rule in rules for name in source_names(rule)]
    found = {name: ranges.tensor(name).astype(np.float32) for name in names if name in ranges}
    if not found:
        raise CheckpointError(f"The activation scales have no entry for {names[0]}; are they for this model?")
    for name, largest in found.items():
        if largest.shape != shape or not (np.isfinite(largest) & (largest >= 0)).all():
            raise CheckpointError(f"The activation scales of {name} must be {shape[0]} finite, unsigned numbers.")
    weights = np.zeros(shape, np.float32)
    for part in (part for rule in rules for part in evaluate(rule, source)):
        if part.shape[1:] != shape:
            raise CheckpointError(f"{part.name} has shape {part.shape}, but the config implies {shape[0]} inputs.")
        weights = np.maximum(weights, np.abs(part.floats).max(0).astype(np.float32))
    return smoothing_factors(np.max(list(found.values()), axis=0), weights)


def _divided(factors: np.ndarray, norm: Linear) -> Linear:
    bias = None if norm.bias is None else norm.bias.astype(np.float32) / factors
    return Linear(norm.name, norm.floats.astype(np.float32) / factors, bias)


def _multiplied(factors: np.ndarray, matrix: Linear) -> Linear:
    return dataclasses.replace(matrix, weight=np.multiply(matrix.floats, factors, dtype=np.float32))
