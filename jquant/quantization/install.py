"""Puts a quantized weight on its layer."""

import numpy as np

from jquant.nn.dense import ExpertDense, Matrix
from jquant.nn.layer import Layer
from jquant.nn.rounding import DynamicRounding, Rounding, StaticRounding
from jquant.nn.weights import HostWeight, Part, from_parts, parts_of
from jquant.quantization.recipes import Recipe
from jquant_kernels import Activations

_BY_TOKEN = {"int8": DynamicRounding(grid="int8"), "fp8": DynamicRounding(grid="float8_e4m3fn")}


def prepared(
    layer: Layer,
    recipe: Recipe,
    weight: HostWeight,
    inputs: StaticRounding | None = None,
    outputs: StaticRounding | None = None,
) -> HostWeight:
    """Sets the layer's `activations`, and gives the weight to assign, with the roundings around it."""
    assert isinstance(layer, Matrix)
    rounding: Rounding | None = recipe.inputs if isinstance(recipe.inputs, DynamicRounding) else inputs
    activations: Activations = recipe.activations
    if isinstance(layer, ExpertDense) and activations in _BY_TOKEN:
        # The experts' kernels do not round by token themselves.
        rounding, activations = rounding or _BY_TOKEN[activations], "float"
    layer.activations = activations
    return from_parts([Part(part.weight, rounding, outputs) for part in parts_of(weight)])


def install(layer: Layer, recipe: Recipe, weight: HostWeight, bias: np.ndarray | None = None, *, backend: str) -> None:
    layer.assign(prepared(layer, recipe, weight), bias, backend=backend)
