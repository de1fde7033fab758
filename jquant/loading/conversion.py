"""Evaluates the rules for each layer of a model, checking and quantizing on the way."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from tqdm.auto import tqdm

from jquant.checkpoints.linear import Linear, UnreadLinear, concatenate, in_memory, split_experts
from jquant.checkpoints.saved.writer import ReadyLayer
from jquant.checkpoints.source import Source
from jquant.converters.rules import Fused, Rule, evaluate, source_names
from jquant.errors import CheckpointError, SchemeError, UnsupportedModelError
from jquant.loading.opening import Opened
from jquant.models import Transformer
from jquant.nn.dense import Embed, ExpertDense, Matrix
from jquant.nn.layer import Layer, layers
from jquant.nn.weights import Composite, HostWeight, from_parts, parts_of
from jquant.nn.wiring import direct_producers
from jquant.quantization import Recipe, Scheme, prepared, quantize_array
from jquant.quantization.calibration import Guide, guides
from jquant.quantization.rounding import Rows
from jquant_kernels import BackendName, QArray

# Changes some rows of a layer before they are quantized.
type Adjustment = Callable[[Linear], Linear]
_UNGUIDED = Guide()


def abstract_model(opened: Opened, dtype: np.dtype, backend: BackendName) -> Transformer:
    try:
        return Transformer(opened.spec, dtype=dtype, backend=backend, origin=opened.origin)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The config describes no model that can be built: {error!r:.200}") from error


def checked_rules(targets: Mapping[str, Layer], opened: Opened) -> dict[str, Rule]:
    """The rule for each target. Fails before anything is read if a tensor is absent or belongs to no layer."""
    if opened.rules is not None and (missing := [path for path in targets if path not in opened.rules]):
        raise UnsupportedModelError(f"The converter has no rule for the layer {missing[0]}.")
    rules = {path: path if opened.rules is None else opened.rules[path] for path in targets}
    opened.source.check_claims((name for rule in rules.values() for name in source_names(rule)), opened.ignored)
    return rules


def source_modules(rules: Mapping[str, Rule], opened: Opened) -> dict[str, list[str]]:
    """For each layer, the checkpoint's own names for its sources."""
    return {path: list(map(opened.source.as_saved, source_names(rule))) for path, rule in rules.items()}


def converted_layers(
    model: Transformer,
    opened: Opened,
    scheme: Scheme | None,
    adjustments: Mapping[str, Adjustment],
    progress: bool | None,
) -> Iterator[ReadyLayer]:
    """Each layer's weights in the portable layout. Every layer is filled and every source is used, or this fails."""
    targets = dict(layers(model))
    rules = checked_rules(targets, opened)
    recipes = {} if scheme is None else scheme.recipes(model, source_modules(rules, opened))
    if scheme is not None and not recipes:
        raise SchemeError("The scheme quantizes no layer of this model; check its rules, or load without it.")
    producers = direct_producers(opened.spec) if opened.keeps_rounded_inputs else {}

    def read(path: str, recipe: Recipe | None = None, guide: Guide = _UNGUIDED) -> Linear:
        return _convert_layer(targets[path], rules[path], opened, adjustments.get(path), recipe, guide)

    def unquantized(path: str) -> tuple[HostWeight | Rows, np.ndarray | None]:
        layer, rule = targets[path], rules[path]
        # The probe needs only a few rows of a table.
        if isinstance(layer, Embed) and isinstance(rule, str) and path not in adjustments:
            linear = _checked(opened.source.lazy_linear(rule), layer.weight_shape, layer)
            return linear.weight, linear.bias
        linear = read(path)
        return linear.weight, linear.bias

    def ready(path: str) -> ReadyLayer:
        layer, recipe = targets[path], recipes.get(path)
        linear = read(path, recipe, advice.get(path, _UNGUIDED))
        vectors = (linear.bias, linear.floats if len(linear.shape) == 1 else None) if recipes else ()
        if not all(vector is None or np.isfinite(vector).all() for vector in vectors):
            raise SchemeError(f"{linear.name} or its bias holds NaN or infinite values, so it cannot be quantized.")
        if recipe is not None:
            assert isinstance(layer, Matrix)
            weight = prepared(layer, recipe, linear.weight)
            return ReadyLayer(path, dataclasses.replace(linear, weight=weight), layer.activations)
        if (producer := producers.get(path, "")) in targets:
            linear = _reading_rounded(linear, read(producer))
        # A head's errors go straight into the logits, so kernels may round its input only finely.
        return ReadyLayer(path, linear, opened.activations.get(path, "precise" if layer.role == "head" else "auto"))

    sizes = {path: math.prod(layer.weight_shape) for path, layer in targets.items()}
    disable = None if progress is None else not progress
    with tqdm(None, "Loading", sum(sizes.values()), False, unit=" weights", unit_scale=True, disable=disable) as bar:
        advice = {} if scheme is None else guides(model, scheme, recipes, unquantized)
        # The largest come first, while little else is in memory.
        paths = sorted(targets, key=lambda path: -sizes[path])
        # Quantizing keeps the cores busy, and must see this thread's JAX settings. Plain reading does neither.
        found = map(ready, paths) if recipes else _one_ahead(ready, paths)
        for path in paths:
            yield next(found)
            bar.update(sizes[path])
    opened.source.check_all_used(opened.ignored)


def _one_ahead(read: Callable[[str], ReadyLayer], paths: list[str]) -> Iterator[ReadyLayer]:
    """Reads the next layer while the caller packs this one."""
    with ThreadPoolExecutor(1) as pool:
        pending = [pool.submit(read, paths[0])]
        for path in paths[1:]:
            pending.append(pool.submit(read, path))
            yield pending.pop(0).result()
    yield pending.pop().result()


def _convert_layer(
    layer: Layer,
    rule: Rule,
    opened: Opened,
    adjust: Adjustment | None,
    recipe: Recipe | None,
    guide: Guide,
) -> Linear:
    shape = layer.weight_shape
    is_split = isinstance(layer, ExpertDense) and opened.rules is not None
    if is_split:
        shape = (shape[0] * shape[1], shape[2])
    # Where the rule has a part for each fused projection, a misshapen one can be named.
    sections = layer.sections if isinstance(layer, Matrix) and isinstance(rule, Fused) else ()
    per_part = isinstance(rule, Fused) and len(sections) == len(rule.parts)
    by_part = recipe is not None and recipe.is_by_row
    parts: list[Linear | UnreadLinear] = []
    for index, part in enumerate(_lazy_parts(rule, opened.source.for_inputs(shape[-1]))):
        rows = sections[index : index + 1] if per_part else part.shape[:1] if isinstance(rule, Fused) else shape[:1]
        part = _checked(part, (*rows, *shape[1:]), layer)
        part = part if adjust is None else adjust(in_memory(part))
        own = guide.rescaling.part(sum(earlier.shape[0] for earlier in parts), part.shape[0])
        parts.append(_rounded(part, recipe, dataclasses.replace(guide, rescaling=own)) if by_part else part)
    linear = _checked(concatenate(parts), shape, layer)
    if is_split:
        linear = split_experts(linear, layer.weight_shape[0])
    return linear if by_part else _rounded(linear, recipe, guide)


def _lazy_parts(rule: Rule, source: Source) -> Iterator[Linear | UnreadLinear]:
    """Those of `evaluate`, but a matrix that the rule takes as it is stays in its file."""
    if isinstance(rule, Fused):
        for part in rule.parts:
            yield from _lazy_parts(part, source)
    else:
        yield from [source.lazy_linear(rule)] if isinstance(rule, str) else evaluate(rule, source)


def _checked[AnyLinear: Linear | UnreadLinear](linear: AnyLinear, shape: tuple[int, ...], layer: Layer) -> AnyLinear:
    if linear.shape != shape:
        raise CheckpointError(f"{linear.name} has shape {linear.shape}, output first, but the config implies {shape}.")
    is_in_parts = isinstance(linear.weight, Composite) and len(linear.weight.parts) > 1
    if is_in_parts and layer.weight_name != "kernel" and not isinstance(layer, ExpertDense):
        raise CheckpointError(f"{linear.name} is stored in several parts, which only a dense layer can be.")
    bias = linear.name.replace(".weight", ".bias")
    if linear.bias is None:
        if layer.bias is not None:
            raise CheckpointError(f"The checkpoint is missing {bias}.")
    elif layer.bias is None:
        # Old quantizers give every layer a bias.
        if isinstance(linear.weight, QArray | Composite) and not linear.bias.any():
            return dataclasses.replace(linear, bias=None)
        raise CheckpointError(f"The checkpoint has an unused tensor, which its config does not account for: {bias}.")
    elif linear.bias.shape != shape[:1]:
        raise CheckpointError(f"{bias} has shape {linear.bias.shape}, but the config implies {shape[:1]}.")
    return linear


def _rounded(linear: Linear | UnreadLinear, recipe: Recipe | None, guide: Guide) -> Linear:
    """Rescaled, and quantized if there is a recipe."""
    rescaling = guide.rescaling
    weight: HostWeight
    if recipe is not None:
        matrix = linear.floats if isinstance(linear, Linear) else linear.weight
        weight = quantize_array(matrix, recipe, name=linear.name, importance=guide.importance, rescaling=rescaling)
    else:
        linear = in_memory(linear)
        weight = linear.weight if rescaling.rows is None else rescaling.weight(linear.floats)
    return Linear(linear.name, weight, rescaling.bias(linear.bias))


def _reading_rounded(linear: Linear, producer: Linear) -> Linear:
    """`linear`, taking the outputs of `producer` on the grid that they are already on."""
    outputs = parts_of(producer.weight)[0].outputs
    if outputs is None:
        return linear
    inputs = jax.tree.map(lambda leaf: leaf[:1], outputs)
    parts = [dataclasses.replace(part, inputs=part.inputs and inputs) for part in parts_of(linear.weight)]
    return dataclasses.replace(linear, weight=from_parts(parts))
