"""Walks through a model with two copies of the data: one in the float model, and one in what is quantized so far."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import ml_dtypes
import numpy as np
from flax import nnx
from tqdm.auto import tqdm

from jquant import specs
from jquant.errors import InputError, SchemeError
from jquant.models import Transformer
from jquant.models.block import Block
from jquant.nn.dense import Embed, ExpertDense, Matrix
from jquant.nn.layer import Layer, layers
from jquant.nn.norm import Norm
from jquant.nn.rounding import StaticRounding
from jquant.nn.weights import Composite, Part
from jquant.nn.wiring import norm_readers
from jquant.quantization.calibration.batches import flows
from jquant.quantization.calibration.gptq import gptq
from jquant.quantization.calibration.guiding import guides
from jquant.quantization.calibration.moments import Moments, Stream, Wanted, advance, call_order, gather
from jquant.quantization.calibration.smoothing import scalable_outputs, smooth
from jquant.quantization.calibration.steps import Step, steps
from jquant.quantization.install import install, prepared
from jquant.quantization.recipes import Recipe, Static
from jquant.quantization.rounding import quantize_array
from jquant.quantization.rules import AWQ, Equalization, Scheme

# A tied table is also looked up, and there every error counts in full.
_TABLE_DAMPING = 0.1


def calibrate(
    model: nnx.Module, scheme: Scheme, recipes: Mapping[str, Recipe], data: Any, *, progress: bool | None = None
) -> None:
    """Quantizes the layers of `model` in place, each after all that run before it."""
    batches = flows(model, data)
    walk = _Walk(model, scheme, recipes)
    # Each is dropped after its turn, since smoothing leaves float32 copies in it.
    exact_steps = collections.deque(steps(nnx.clone(model)))
    # Tables come first in every model. One that is also the head is rounded again when its inputs are known.
    for path in recipes:
        if isinstance(walk.layers[path], Embed):
            walk.round_plainly(path)
    exact_batches = batches
    disable = None if progress is None else not progress
    for step in tqdm(steps(model), "Calibrating", len(exact_steps), leave=False, unit="stage", disable=disable):
        stream, exact = Stream(step.module, batches), Stream(exact_steps.popleft().module, exact_batches)
        walk.equalize(step, stream, exact)
        walk.smooth(step, stream, exact)
        for path in call_order(step.run, stream):
            if step.prefix + path in recipes:
                walk.quantize(step, path, stream, exact)
        batches = advance(step.run, stream)
        exact_batches = advance(step.run, exact) if scheme.gptq else batches
    for path in recipes:
        if not walk.layers[path].is_quantized:
            walk.round_plainly(path)


class _Walk:
    def __init__(self, model: nnx.Module, scheme: Scheme, recipes: Mapping[str, Recipe]) -> None:
        self.scheme, self.recipes, self.layers = scheme, recipes, dict(layers(model))
        spec = model.spec if isinstance(model, Transformer) else None
        self.method = None if isinstance(scheme.smoothing, Equalization) else scheme.smoothing
        self.guides = {}
        if isinstance(scheme.smoothing, Equalization):
            self.guides = guides(model, scheme, recipes, lambda path: self.layers[path].export())
        self.scalable = scalable_outputs(spec, self.layers, self.method) if spec and self.method else {}
        if self.method and not self.scalable:
            raise SchemeError(
                "Smoothing needs pre-norm blocks with float weights of their own, in a model from `jquant.load`; use a "
                "scheme without it, such as 'w8a8' or 'int4'."
            )
        # Each LayerNorm whose output is rounded, by its first reader.
        self.rounded_norms = {
            readers[0]: norm
            for norm, readers in (norm_readers(spec) if spec and scheme.norm_outputs else {}).items()
            if isinstance(layer := self.layers[norm], Norm) and layer.centered and set(readers) <= recipes.keys()
        }

    def round_plainly(self, path: str) -> None:
        layer, recipe = self.layers[path], self.recipes[path]
        install(layer, recipe, quantize_array(np.asarray(layer.export()[0]), recipe, name=path), backend=layer.backend)

    def equalize(self, step: Step, *streams: Stream) -> None:
        for path, layer in (pair for stream in streams for pair in layers(stream.module)):
            if guide := self.guides.get(step.prefix + path):
                guide.rescaling.apply(layer)

    def smooth(self, step: Step, stream: Stream, exact: Stream) -> None:
        method, exact_layers = self.method, dict(layers(exact.module))
        for producer in (step.prefix + path for path in exact_layers):
            readers = self.scalable.get(producer, ())
            if method is None or not any(reader in self.recipes for reader in readers):
                continue
            first = readers[0].removeprefix(step.prefix)
            moments = _checked(gather(step.run, first, Wanted(gram=isinstance(method, AWQ)), stream), readers[0])
            smooth(method, self.layers[producer], [(self.layers[r], self.recipes.get(r)) for r in readers], moments)
            for path in (producer, *readers):
                layer = self.layers[path]
                exact_layers[path.removeprefix(step.prefix)].assign(*layer.export(), backend=layer.backend)

    def quantize(self, step: Step, path: str, stream: Stream, exact: Stream) -> None:
        name, method = step.prefix + path, self.scheme.gptq
        layer, recipe = self.layers[name], self.recipes[name]
        assert isinstance(layer, Matrix)
        is_table = isinstance(layer, Embed)
        wanted = Wanted(
            gram=method is not None,
            residual_drift=path == _residual_writer(step.module),
            output_peak=recipe.outputs is not None,
            stresses_first=path in _causal_projections(step.module),
        )
        moments = _checked(gather(step.run, path, wanted, stream, None if is_table or not method else exact), name)
        weight = np.asarray(dict(layers(exact.module))[path].export()[0])
        if method is None:
            rounded = quantize_array(weight, recipe, name=name, importance=np.asarray(moments.squares))
        else:
            rounded = gptq(weight, moments, recipe, max(method.damping, _TABLE_DAMPING * is_table), name)
        peak = np.asarray(moments.peak).max(keepdims=True)
        if name in self.rounded_norms:
            norm = self.layers[self.rounded_norms[name]]
            rounding = _static(self.scheme.norm_outputs, np.full(norm.weight_shape, peak), norm)
            norm.assign(Composite((Part(norm.export()[0], outputs=rounding),)), backend=norm.backend)
        inputs = _static(recipe.inputs, peak, layer)
        outputs = None if moments.output_peak is None else _static(recipe.outputs, _by_section(moments, layer), layer)
        layer.assign(prepared(layer, recipe, rounded, inputs, outputs), backend=layer.backend)


def _causal_projections(module: nnx.Module) -> list[str]:
    branches = module.spec.branches if isinstance(module, Block) else ()
    return [f"{each.name}.qkv" for each in branches if isinstance(each.body, specs.SelfAttention) and each.body.causal]


def _residual_writer(module: nnx.Module) -> str | None:
    """The stage's last matrix, if its output is added to the residual stream as it is."""
    if not isinstance(module, Block):
        return None
    branch = module.spec.branches[-1]
    if branch.output_norm is not None or branch.scale != 1:
        return None
    is_attention = isinstance(branch.body, specs.SelfAttention | specs.CrossAttention)
    return f"{branch.name}.{'output' if is_attention else 'down'}"


def _checked(moments: Moments, name: str) -> Moments:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(moments)):
        raise InputError(f"The calibration data gives {name} NaN or infinite inputs; check the data, or use float32.")
    return moments


def _by_section(moments: Moments, layer: Matrix) -> np.ndarray:
    """For each output, the peak of the projection that it belongs to."""
    peaks = np.asarray(moments.output_peak)
    ends = np.cumsum(layer.sections or peaks.shape)
    return np.concatenate([np.full_like(part, part.max()) for part in np.split(peaks, ends[ends < len(peaks)])])


def _static(rule: object, peaks: np.ndarray, layer: Layer) -> StaticRounding | None:
    if not isinstance(rule, Static):
        return None
    highest = float((ml_dtypes.iinfo if "int" in rule.grid else ml_dtypes.finfo)(rule.grid).max)
    scale = np.where(peaks > 0, peaks, 1).astype(np.float32) / np.float32(highest)
    return StaticRounding(
        grid=rule.grid, scale=np.tile(scale, (layer.weight_shape[0], 1)) if isinstance(layer, ExpertDense) else scale
    )
