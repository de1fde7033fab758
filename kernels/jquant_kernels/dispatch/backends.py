"""Finds backends by name and moves weights between their layouts."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels import reference
from jquant_kernels.backend import Backend, Declined
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import PORTABLE, BackendName, QArray

_INTERPRET = jax.make_user_context(False)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Runs GPU and TPU kernels in Pallas' interpreter, which needs no device."""
    with _INTERPRET(True):
        yield


def is_interpreted() -> bool:
    return _INTERPRET.value


def is_on_hardware(name: BackendName) -> bool:
    """Whether the backend's kernels run on a real GPU or TPU."""
    return name in ("gpu", "tpu") and jax.default_backend() == name and not is_interpreted()


def resolve_backend(name: str) -> BackendName:
    """Turns "auto" into the backend for JAX's default device, and checks any other name."""
    if name == "auto":
        name = jax.default_backend()
        return cast(BackendName, name) if name in get_args(BackendName) else "reference"
    if name not in get_args(BackendName):
        raise OperandError(f"Unknown backend {name!r}; use auto, {', '.join(get_args(BackendName))}.")
    return cast(BackendName, name)


def get_backend(name: BackendName) -> Backend:
    if name == "reference":
        raise Declined("the reference backend has no kernels")
    return _load_backend(name, is_interpreted())


@functools.cache
def _load_backend(name: BackendName, interpret: bool) -> Backend:
    # Imported on demand: Pallas and LLVM each take a while, and a process needs one of them.
    module = importlib.import_module(f"jquant_kernels.{name}")
    return getattr(module, f"{name.capitalize()}Backend")(interpret=interpret)


def place(array: np.ndarray, backend: str = "auto") -> jax.Array:
    """Moves a weight from the host to the backend's device."""
    name = resolve_backend(backend)
    return jax.device_put(array) if name == "reference" else get_backend(name).place(array)


def pack(weight: QArray, backend: str = "auto") -> QArray:
    """`weight` on the device, in the backend's layout. A format that the backend declines stays portable."""
    laid_out = packed(weight, backend)
    return laid_out if _is_traced(weight) else jax.tree.map(lambda leaf: place(leaf, backend), laid_out)


def packed(weight: QArray, backend: str = "auto") -> QArray:
    """`weight` in the backend's layout, with NumPy leaves unless it is traced."""
    name = resolve_backend(backend)
    weight = unpack(weight) if _is_traced(weight) else jax.device_get(unpack(weight))
    with contextlib.suppress(Declined):
        weight = get_backend(name).pack(weight)
    return weight


def _is_traced(weight: QArray) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weight))


def unpack(weight: QArray, rows: jax.Array | None = None) -> QArray:
    """`weight`, or some of its rows, in the portable layout."""
    if weight.layout != PORTABLE:
        return get_backend(weight.layout.backend).unpack(weight, rows)
    return weight if rows is None else reference.take_rows(weight, rows)


def to_input_order(columns: jax.Array, order: jax.Array | None) -> jax.Array:
    """Moves the stored columns of `[..., N, K]` to the inputs that they multiply."""
    return columns if order is None else jnp.take_along_axis(columns, jnp.argsort(order)[..., None, :], axis=-1)


def dequantize(weight: QArray, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The float matrix `[..., N, K]` that `weight` stands for."""
    return to_input_order(reference.dequantize(unpack(weight)), weight.order).astype(dtype)
