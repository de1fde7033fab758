"""What one pass of made-up tokens tells rounding: which inputs are large, and how to even them out."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from jquant import specs
from jquant.models import Transformer
from jquant.nn.layer import Layer, layers
from jquant.nn.wiring import hidden_readers, norm_readers
from jquant.quantization.calibration.probing import Read, probe
from jquant.quantization.recipes import Recipe
from jquant.quantization.rescaling import UNSCALED, Rescaling, rescalable, shrinking
from jquant.quantization.rules import Equalization, Scheme

# A few tokens find the outliers. A search on a coarse grid also gains from knowing the other inputs' sizes.
_FEW_TOKENS, _MANY_TOKENS = 32, 128
# Of a feature's mean square to the median's.
_LARGEST_RATIO = 1e6
# Factors on a grid do not change with the last bits of a machine's sums.
_FACTORS_PER_OCTAVE = 4


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Guide:
    """How to treat one layer. `importance` is the mean square of each input after the rescaling."""

    rescaling: Rescaling = UNSCALED
    importance: np.ndarray | None = None


def guides(model: object, scheme: Scheme, recipes: Mapping[str, Recipe], read: Read) -> dict[str, Guide]:
    """A guide for any path. `read` gives a layer's float weight and bias, and is called only if the pass is of use."""
    found: dict[str, Guide] = collections.defaultdict(Guide)
    if not isinstance(model, Transformer):
        return found
    method = scheme.smoothing if isinstance(scheme.smoothing, Equalization) else None
    own = dict(layers(model))
    links = _links(model.spec, own, recipes) if method else {}
    is_coarse = any(recipe.is_searched and recipe.format.bits < 8 for recipe in recipes.values())
    if not (links or is_coarse):
        return found
    squares = probe(model, read, _MANY_TOKENS if is_coarse else _FEW_TOKENS)
    rows: dict[str, np.ndarray] = {}
    columns: dict[str, np.ndarray] = {}
    for producer, readers in links.items():
        if method and readers[0] in squares:
            factors = _factors(squares[readers[0]], method.power)
            rows[producer] = shrinking(factors, own[producer].weight_shape[0])
            columns |= dict.fromkeys(readers, factors)
    for path in squares.keys() | rows.keys() | columns.keys():
        importance = squares[path] / np.square(columns.get(path, 1)) if path in squares else None
        found[path] = Guide(rescaling=Rescaling(rows=rows.get(path), columns=columns.get(path)), importance=importance)
    return found


def _links(
    spec: specs.ModelSpec, own: Mapping[str, Layer], recipes: Mapping[str, Recipe]
) -> dict[str, tuple[str, ...]]:
    """Each layer whose outputs can shrink, with its readers. A matrix that stays float also stays as it is."""
    free = rescalable(own)
    matrices = free & recipes.keys()
    # A row that shares its scale with others would lose as many levels as it shrinks.
    by_row = {path for path in matrices if recipes[path].is_by_row}
    return {
        path: readers
        for links, producers in ((norm_readers(spec), free), (hidden_readers(spec), by_row))
        for path, readers in links.items()
        if path in producers and matrices.issuperset(readers)
    }


def _factors(squares: np.ndarray, power: float) -> np.ndarray:
    """At least 1: a feature that was quiet on so few tokens may not be so on others."""
    typical = np.median(squares[squares > 0]) if squares.any() else 1
    octaves = power * np.log2(np.clip(squares.astype(np.float64) / typical, 1, _LARGEST_RATIO))
    return np.exp2(np.rint(octaves * _FACTORS_PER_OCTAVE) / _FACTORS_PER_OCTAVE).astype(np.float32)
