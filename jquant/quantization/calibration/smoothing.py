"""SmoothQuant and AWQ: both move a factor for each feature from one layer's output into the matrices that read it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jquant_kernels
from jquant import specs
from jquant.nn.layer import Layer
from jquant.nn.wiring import norm_readers, smoothing_factors
from jquant.quantization.calibration.moments import Moments, product
from jquant.quantization.recipes import Recipe
from jquant.quantization.rounding import quantize_array
from jquant.quantization.rules import AWQ, SmoothQuant

_AWQ_POWERS = np.linspace(0, 0.7, 8)
# The power is chosen on a sample of each matrix's rows.
_AWQ_ROWS = 256
_dequantize = jax.jit(jquant_kernels.dequantize)


def scalable_outputs(spec: specs.ModelSpec, method: SmoothQuant | AWQ) -> dict[str, tuple[str, ...]]:
    """Each layer whose output can be rescaled without changing the model, with the matrices that read it."""
    found = norm_readers(spec)
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)) if isinstance(method, AWQ) else ():
        for index, block in enumerate(stack.blocks if stack else ()):
            for branch in block.branches:
                body, path = branch.body, f"{name}.blocks.{index}.{branch.name}"
                if isinstance(body, specs.FeedForward) and (body.gated or body.activation == "relu"):
                    found[f"{path}.up"] = (f"{path}.down",)
    return found


def smooth(
    method: SmoothQuant | AWQ,
    producer: Layer,
    readers: Sequence[tuple[Layer, Recipe | None]],
    moments: Moments,
) -> None:
    """Rescales float layers in place. `moments` are those of the producer's output."""
    weights = [np.asarray(layer.export()[0], np.float32) for layer, _ in readers]
    rows = [weight.reshape(-1, weight.shape[-1]) for weight in weights]
    if isinstance(method, SmoothQuant):
        peak, largest = np.asarray(moments.peak), np.max([np.abs(each).max(0) for each in rows], axis=0)
        # A feature that was silent, or that nothing reads, tells nothing about its range.
        factors = np.where((peak > 0) & (largest > 0), smoothing_factors(peak, largest, method.alpha), 1)
    else:
        factors = _awq_factors(
            [(each, recipe) for each, (_, recipe) in zip(rows, readers, strict=True) if recipe], moments
        )
    for weight, (layer, _) in zip(weights, readers, strict=True):
        layer.assign(weight * factors, backend=layer.backend)
    scale, bias = producer.export()
    # Of a gated projection, only the second half is linear.
    divisors = np.concatenate([np.ones(scale.shape[0] - len(factors), np.float32), factors])
    scaled = (np.asarray(scale, np.float32).T / divisors).T
    producer.assign(scaled, None if bias is None else bias / divisors, backend=producer.backend)


def _awq_factors(matrices: Sequence[tuple[np.ndarray, Recipe]], moments: Moments) -> np.ndarray:
    squares = np.asarray(moments.squares)
    if not squares.any():
        return np.ones_like(squares)
    sizes = np.sqrt(np.clip(squares / np.median(squares[squares > 0]), 1e-2, 1e4))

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
