"""SmoothQuant and AWQ: both move a factor for each feature from one layer's output into the matrices that read it."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jquant_kernels
from jquant import specs
from jquant.nn.layer import Layer
from jquant.nn.wiring import hidden_readers, norm_readers, smoothing_factors
from jquant.quantization.calibration.moments import Moments, product
from jquant.quantization.recipes import Recipe
from jquant.quantization.rescaling import Rescaling, rescalable, shrinking
from jquant.quantization.rounding import quantize_array
from jquant.quantization.rules import AWQ, SmoothQuant

_AWQ_POWERS = np.linspace(0, 0.7, 8)
# The power is chosen on a sample of each matrix's rows.
_AWQ_ROWS = 256
_dequantize = jax.jit(jquant_kernels.dequantize)


def scalable_outputs(
    spec: specs.ModelSpec, own: Mapping[str, Layer], method: SmoothQuant | AWQ
) -> dict[str, tuple[str, ...]]:
    """Each layer whose output can be rescaled without changing the model, with the matrices that read it."""
    links = norm_readers(spec) | (hidden_readers(spec) if isinstance(method, AWQ) else {})
    free = rescalable(own)
    return {path: readers for path, readers in links.items() if free >= {path, *readers}}


def smooth(
    method: SmoothQuant | AWQ,
    producer: Layer,
    readers: Sequence[tuple[Layer, Recipe | None]],
    moments: Moments,
) -> None:
    """Rescales float layers in place. `moments` are those of the producer's output."""
    rows = [np.asarray(layer.export()[0], np.float32).reshape(-1, layer.weight_shape[-1]) for layer, _ in readers]
    if isinstance(method, SmoothQuant):
        largest_of_each = [abs(each).max(0) for each in rows]
        peak, largest = np.asarray(moments.peak), np.max(largest_of_each, axis=0)
        # A feature that was silent, or that nothing reads, tells nothing about its range.
        is_known = (peak > 0) & (largest > 0)
        factors = np.where(is_known, smoothing_factors(peak, largest, method.alpha), 1)
    else:
        factors = _awq_factors(
            [(each, recipe) for each, (_, recipe) in zip(rows, readers, strict=True) if recipe], moments
        )
    for layer, _ in readers:
        Rescaling(columns=factors).apply(layer)
    Rescaling(rows=shrinking(factors, producer.weight_shape[0])).apply(producer)


def _awq_factors(matrices: Sequence[tuple[np.ndarray, Recipe]], moments: Moments) -> np.ndarray:
    squares = np.asarray(moments.squares)
    if not squares.any():
        return np.ones_like(squares)
    typical = np.median(squares[squares > 0])
    relative = (squares / typical).clip(1e-2, 1e4)
    sizes = np.sqrt(relative)

    def error(factors: np.ndarray) -> float:
        total = 0.0
        for weight, recipe in matrices:
            sample = weight[:: -(-len(weight) // _AWQ_ROWS)]
            rounded = _dequantize(quantize_array(sample * factors, recipe, importance=squares / factors**2))
            total += float(_output_error(rounded / factors - sample, moments.gram)) * len(weight) / len(sample)
        return total

    return min((sizes ** np.float32(power) for power in _AWQ_POWERS), key=error)


@jax.jit
def _output_error(difference: jax.Array, gram: jax.Array) -> jax.Array:
    return jnp.vdot(product(difference, gram), difference)
