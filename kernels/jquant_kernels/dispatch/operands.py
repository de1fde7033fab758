"""Checks that the operations share."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import QArray

Activations = Literal["auto", "precise", "float", "int8", "fp8"]
# With these, a CPU kernel may round of its own accord.
OPTIONAL_ROUNDING: tuple[Activations, ...] = ("auto", "precise")


def check_floats(**arrays: Any) -> None:
    for name, array in arrays.items():
        _check_array(name, array)
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
            raise OperandError(f"{name} has dtype {array.dtype}; expected a float dtype of 16 bits or more.")


def check_quantized(name: str, weight: Any) -> None:
    if not isinstance(weight, QArray):
        raise OperandError(f"{name} is a {type(weight).__name__}; expected a QArray.")


def check_product(x: jax.Array, weight_shape: tuple[int, ...], *, ndim: int, activations: str = "auto") -> None:
    """Checks activations `[..., K]` against a weight `[..., N, K]` with `ndim` axes."""
    check_floats(x=x)
    if activations not in get_args(Activations):
        raise OperandError(f"Unknown activations {activations!r}; use one of {', '.join(get_args(Activations))}.")
    if len(weight_shape) != ndim:
        raise OperandError(f"The weight has shape {weight_shape}; expected {ndim} axes.")
    if x.ndim == 0 or x.shape[-1] != weight_shape[-1]:
        raise OperandError(f"The input has shape {x.shape}, but the weight takes {weight_shape[-1]} features.")


def row_marks(needed: Any, x: jax.Array) -> jax.Array | None:
    if needed is None:
        return None
    if (getattr(needed, "shape", None), getattr(needed, "dtype", None)) != (x.shape[:-1], np.bool):
        raise OperandError(f"`needed` must be an array of booleans of shape {x.shape[:-1]}, one for each row.")
    return needed.ravel()


def as_int32(name: str, indices: Any) -> Any:
    """Saturates where a cast would wrap around into range. Call it outside `jit`, which casts int64 on entry."""
    _check_array(name, indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise OperandError(f"{name} has dtype {indices.dtype}; expected integers.")
    if indices.dtype == np.int32:
        return indices
    given, wanted = jnp.iinfo(indices.dtype), np.iinfo(np.int32)
    low, high = (indices.dtype.type(bound) for bound in (max(given.min, wanted.min), min(given.max, wanted.max)))
    return indices.clip(low, high).astype(np.int32)


def _check_array(name: str, array: Any) -> None:
    if not (hasattr(array, "shape") and isinstance(getattr(array, "dtype", None), np.dtype)):
        raise OperandError(f"{name} is a {type(array).__name__}; expected a NumPy or JAX array.")
