"""Evaluates a converter's rules for each layer of a model, checking and quantizing on the way."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

from jquant.checkpoints.linear import Linear, concatenate, split_experts
from jquant.checkpoints.source import Source
from jquant.converters.registry import Conversion
from jquant.converters.rules import Fused, Rule, evaluate, source_names
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.nn.dense import ExpertDense, Matrix
from jquant.nn.layer import Layer
from jquant.quantization.rounding import quantize_array
from jquant.quantization.schemes import Recipe, Scheme


def converted_layers(
    targets: Mapping[str, Layer], conversion: Conversion, source: Source, scheme: Scheme
) -> Iterator[tuple[str, Linear]]:
    """Each target's weights in the portable layout. Every target is filled and every source is used, or this fails."""
    scheme.check_rules(targets.items())
    if missing := [path for path in targets if path not in conversion.rules]:
        raise UnsupportedModelError(f"The converter has no rule for the layer {missing[0]}.")
    source.check_claims((name for path in targets for name in source_names(conversion.rules[path])), conversion.ignored)
    # The largest come first, while little else is in memory.
    for path in sorted(targets, key=lambda path: -math.prod(targets[path].weight_shape)):
        layer = targets[path]
        yield path, _convert_layer(layer, conversion.rules[path], source, scheme.recipe(path, layer))
    source.check_all_used(conversion.ignored)


def _convert_layer(layer: Layer, rule: Rule, source: Source, recipe: Recipe | None) -> Linear:
    shape = layer.weight_shape
    if isinstance(layer, ExpertDense):
        shape = (shape[0] * shape[1], shape[2])
    # Where the rule has a part for each fused projection, a misshapen one can be named.
    sections = layer.sections if isinstance(layer, Matrix) and isinstance(rule, Fused) else ()
    per_part = isinstance(rule, Fused) and len(sections) == len(rule.parts)
    # Groups along the output axis cross from one part to the next.
    by_part = recipe is not None and recipe.format.group_axis == "input"
    parts = []
    for index, part in enumerate(evaluate(rule, source)):
        rows = sections[index : index + 1] if per_part else part.shape[:1] if isinstance(rule, Fused) else shape[:1]
        _check(part, (*rows, *shape[1:]), layer)
        parts.append(_quantized(part, recipe) if by_part else part)
    linear = concatenate(parts)
    _check(linear, shape, layer)
    if isinstance(layer, ExpertDense):
        linear = split_experts(linear, layer.weight_shape[0])
    return linear if by_part else _quantized(linear, recipe)


def _check(linear: Linear, shape: tuple[int, ...], layer: Layer) -> None:
    if linear.shape != shape:
        raise CheckpointError(f"{linear.name} has shape {linear.shape}, output first, but the config implies {shape}.")
    bias = linear.name.replace(".weight", ".bias")
    if linear.bias is None:
        if layer.bias is not None:
            raise CheckpointError(f"The checkpoint is missing {bias}.")
    elif layer.bias is None:
        raise CheckpointError(f"The checkpoint has an unused tensor, which its config does not account for: {bias}.")
    elif linear.bias.shape != shape[:1]:
        raise CheckpointError(f"{bias} has shape {linear.bias.shape}, but the config implies {shape[:1]}.")


def _quantized(linear: Linear, recipe: Recipe | None) -> Linear:
    if recipe is None:
        return linear
    return dataclasses.replace(linear, weight=quantize_array(linear.floats, recipe, name=linear.name))
