"""Quantizes or repacks a model that is in memory."""

import logging
from types import EllipsisType
from typing import Any

import jax
import numpy as np
from flax import nnx

import jquant_kernels
from jquant.errors import SchemeError
from jquant.models import Transformer
from jquant.nn.dense import Matrix
from jquant.nn.inspection import verify_kernels
from jquant.nn.layer import Layer, layers, weight_bytes
from jquant.quantization.calibration import calibrate, guides
from jquant.quantization.foreign import adopted
from jquant.quantization.install import install
from jquant.quantization.recipes import Recipe
from jquant.quantization.rounding import quantize_array
from jquant.quantization.rules import Scheme, Sources
from jquant.quantization.schemes import SchemeLike, resolve_scheme
from jquant.sharding import MeshLike, place_modules, resolve_mesh

_log = logging.getLogger(__name__)


def quantize[Model: nnx.Module](
    model: Model,
    scheme: SchemeLike,
    *,
    calibration: Any = None,
    sources: Sources | None = None,
    progress: bool | None = None,
) -> Model:
    """A quantized copy of any NNX model. Logs its bytes before and after, at the level INFO.

    Its `nnx.Linear`, `nnx.LinearGeneral` and `nnx.Embed` layers become jquant's.

    Args:
        calibration: token ids `[samples, tokens]`, or batches of the model's inputs: arrays, tuples or dicts.
        sources: the checkpoint's names for each layer, so that rules can use them.
        progress: whether calibration draws a progress bar on stderr; by default, if that is a terminal.
    """
    scheme = resolve_scheme(scheme)
    if not isinstance(model, nnx.Module):
        raise SchemeError(f"`quantize` takes an NNX model, not a {type(model).__name__}; use `jquant.load` for that.")
    if calibration is None:
        scheme.check_data_free()
    elif (mesh := _mesh_of(model)) is not None:
        # Calibration watches whole layers, one at a time.
        quantized = quantize(to(model, mesh=None), scheme, calibration=calibration, sources=sources, progress=progress)
        return to(quantized, mesh=mesh)
    before, model = weight_bytes(model), adopted(model)
    found, recipes = dict(layers(model)), scheme.recipes(model, sources)
    if not recipes:
        raise SchemeError("The scheme quantizes no layer of this model, which needs dense or embedding layers.")
    for path in recipes:
        if found[path].is_quantized:
            raise SchemeError(f"{path} is already quantized; start from the float model.")
    for path, layer in found.items():
        # Rounding checks its own matrices, but in calibration a bad one would first spoil what the next layers see.
        checks_itself = path in recipes and calibration is None and layer.placement is None
        unchecked = layer.stored_bias() if checks_itself else layer.export()
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(unchecked)):
            raise SchemeError(f"{path} holds NaN or infinite weights, which cannot be quantized.")
    ties = _ties(found)
    for path, first in ties.items():
        if recipes.get(first) != recipes.get(path):
            raise SchemeError(f"{first} and {path} share their weight; give them one recipe.")
    recipes = {path: recipe for path, recipe in recipes.items() if path not in ties}
    if calibration is None:
        _round(model, found, scheme, recipes)
    else:
        calibrate(model, scheme, recipes, calibration, progress=progress)
    _retie(found, ties)
    _verify(model)
    after = weight_bytes(model)
    _log.info(
        "Quantized %d matrices: %d bytes before, %d after (%.0f%%).", len(recipes), before, after, 100 * after / before
    )
    return model


def to[Model: nnx.Module](
    model: Model, *, backend: str | None = None, mesh: MeshLike | EllipsisType | None = ...
) -> Model:
    """A copy of the model with the same weights, packed for another backend or spread over another mesh.

    What is not given stays as it is. `mesh=None` brings the model to one device.
    """
    name = None if backend is None else jquant_kernels.resolve_backend(backend)
    devices = resolve_mesh(_mesh_of(model) if isinstance(mesh, EllipsisType) else mesh)
    sources, model = dict(layers(model)), nnx.clone(model)
    place_modules(model, devices)
    found = dict(layers(model))
    ties = _ties(found)
    for path, layer in found.items():
        layer.assign(*sources[path].export(), backend=name or layer.backend)
    for _, module in nnx.iter_modules(model):
        if isinstance(module, Transformer):
            module.backend = name or module.backend
    _retie(found, ties)
    _verify(model)
    return model


def _mesh_of(model: nnx.Module) -> jax.sharding.Mesh | None:
    return model.mesh if isinstance(model, Transformer) else None


def _verify(model: nnx.Module) -> None:
    # A foreign model's dtype is not known until it is called.
    if isinstance(model, Transformer):
        verify_kernels(model, model.dtype)


def _round(model: nnx.Module, found: dict[str, Layer], scheme: Scheme, recipes: dict[str, Recipe]) -> None:
    advice = guides(model, scheme, recipes, lambda path: found[path].export())
    for path, layer in found.items():
        rescaling, importance = advice[path].rescaling, advice[path].importance
        if path not in recipes:
            rescaling.apply(layer)
            continue
        weight, bias = layer.export()
        rounded = quantize_array(
            np.asarray(weight), recipes[path], name=path, importance=importance, rescaling=rescaling
        )
        # A bias that needs no change keeps its variable, which other layers may share.
        bias = None if rescaling.rows is None else rescaling.bias(bias)
        install(layer, recipes[path], rounded, bias, backend=layer.backend)


def _ties(found: dict[str, Layer]) -> dict[str, str]:
    """For each matrix whose weight is an earlier one's too, that one."""
    owners: dict[tuple[int, str], str] = {}
    firsts = {
        path: owners.setdefault((id(getattr(layer, layer.weight_name)), layer.weight_name), path)
        for path, layer in found.items()
        if isinstance(layer, Matrix)
    }
    return {path: first for path, first in firsts.items() if first != path}


def _retie(found: dict[str, Layer], ties: dict[str, str]) -> None:
    for path, first in ties.items():
        for name in (found[path].weight_name, "activations", "backend"):
            setattr(found[path], name, getattr(found[first], name))
