"""Matrix products and row lookup."""

import dataclasses
import functools
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels import reference
from jquant_kernels.dispatch import selection
from jquant_kernels.dispatch.backends import resolve_backend, to_input_order, unpack
from jquant_kernels.dispatch.selection import Call
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import QArray

Activations: TypeAlias = Literal["auto", "float", "int8", "fp8"]
_ROUNDED_DTYPES = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}


def matmul_call(
    x: jax.Array, weight: QArray, x_scale: jax.Array | None, bias: jax.Array | None, dtype: np.dtype, may_round: bool
) -> Call:
    return Call(
        operation="matmul",
        backend=weight.layout.backend,
        operands=(x, weight, x_scale, bias),
        candidates=lambda backend: backend.matmul(x, weight, dtype, may_round),
        fallback=lambda x, weight, x_scale, bias: reference.matmul(x, unpack(weight), x_scale, bias, dtype),
    )


def lookup_call(table: QArray, ids: jax.Array, dtype: np.dtype) -> Call:
    return Call(
        operation="lookup",
        backend=table.layout.backend,
        operands=(table, ids),
        candidates=lambda backend: backend.lookup(table, ids, dtype),
        fallback=lambda table, ids: reference.dequantize(unpack(table, ids)).astype(dtype),
    )


@functools.partial(jax.jit, static_argnames="activations")
def matmul(
    x: jax.Array,
    weight: QArray,
    bias: jax.Array | None = None,
    *,
    activations: Activations = "auto",
    input_scale: jax.Array | None = None,
) -> jax.Array:
    """`x @ weight.T + bias` for `x` `[..., K]` and `weight` `[N, K]`, in the dtype of `x` with float32 sums.

    Gradients reach `x` and `bias`, straight through any rounding of `x`.

    Args:
        activations: "auto" lets CPU kernels round `x` to int8 in small groups, and "float" forbids that. "int8" and
            "fp8" round each row of `x` on every backend.
        input_scale: a static scale for "int8" and "fp8", in place of each row's own.
    """
    check_operands(x, weight.shape, ndim=2, activations=activations)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise OperandError(f"The bias has shape {bias.shape}, but the weight has {weight.shape[0]} outputs.")
    if input_scale is not None and activations not in _ROUNDED_DTYPES:
        raise OperandError(f"input_scale needs activations 'int8' or 'fp8', not {activations!r}.")
    dtype, shape = x.dtype, (*x.shape[:-1], weight.shape[0])
    if x.size == 0:
        return jnp.zeros(shape, dtype)

    def kernel(x: jax.Array, weight: QArray, bias: jax.Array | None, input_scale: jax.Array | None) -> jax.Array:
        if activations in _ROUNDED_DTYPES:
            codes, x_scale = reference.round_rows(x, _ROUNDED_DTYPES[activations], input_scale)
            call = matmul_call(codes, weight, x_scale, bias, dtype, False)
            if selection.choose(call).kernel.name != selection.XLA:
                return selection.run(call)
            x = (codes.astype(jnp.float32) * x_scale).astype(dtype)
        return selection.run(matmul_call(x, weight, None, bias, dtype, activations == "auto"))

    def equivalent(x: jax.Array, weight: QArray, bias: jax.Array | None, _: jax.Array | None) -> jax.Array:
        return reference.matmul(x, unpack(jax.lax.stop_gradient(weight)), None, bias, dtype)

    rows = x.reshape(-1, x.shape[-1])
    if weight.order is not None:
        rows, weight = rows[:, weight.order], dataclasses.replace(weight, order=None)
    return differentiated_as(batched_by_rows(kernel, 1), equivalent)(rows, weight, bias, input_scale).reshape(shape)


@functools.partial(jax.jit, static_argnames=("transposed", "backend"))
def float_matmul(x: jax.Array, weight: jax.Array, *, transposed: bool = False, backend: str = "auto") -> jax.Array:
    """`x @ weight` for a float matrix `[K, N]`, or `[N, K]` if `transposed`, without a widened copy of it."""
    check_operands(x, weight.shape if transposed else weight.shape[::-1], ndim=2)

    def equivalent(x: jax.Array, weight: jax.Array) -> jax.Array:
        return reference.float_matmul(x, weight, transposed).astype(x.dtype)

    def call(x: jax.Array, weight: jax.Array) -> Call:
        return Call(
            operation="float_matmul",
            backend=resolve_backend(backend),
            operands=(x, weight),
            candidates=lambda backend: backend.float_matmul(x, weight, transposed),
            fallback=equivalent,
        )

    rows = x.reshape(-1, x.shape[-1])
    if x.size == 0 or selection.choose(call(rows, weight)).kernel.name == selection.XLA:
        return equivalent(x, weight)
    kernel = batched_by_rows(lambda x, weight: selection.run(call(x, weight)), 1)
    return differentiated_as(kernel, equivalent)(rows, weight).reshape(*x.shape[:-1], -1)


@functools.partial(jax.jit, static_argnames="dtype")
def lookup(table: QArray, ids: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Rows `[..., K]` of `table` `[N, K]`. An id outside the table gives a row of NaN."""
    if table.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise OperandError(f"lookup takes a matrix and integer ids, not shape {table.shape} and {ids.dtype} ids.")
    shape = (*ids.shape, table.shape[1])
    if ids.size == 0:
        return jnp.zeros(shape, dtype)
    ids = ids.reshape(-1).astype(jnp.int32)
    in_range = jnp.clip(ids, 0, table.shape[0] - 1)
    kernel = batched_by_rows(lambda ids, table: selection.run(lookup_call(table, ids, jnp.dtype(dtype))), 1)
    rows = to_input_order(kernel(in_range, jax.lax.stop_gradient(table)), table.order)
    return jnp.where((in_range == ids)[:, None], rows, jnp.nan).reshape(shape)


def check_operands(x: jax.Array, weight_shape: tuple[int, ...], *, ndim: int, activations: str = "auto") -> None:
    """Checks activations `[..., K]` against a weight `[..., N, K]` with `ndim` axes."""
    if activations not in get_args(Activations):
        raise OperandError(f"Unknown activations {activations!r}; use one of {', '.join(get_args(Activations))}.")
    if len(weight_shape) != ndim:
        raise OperandError(f"The weight has shape {weight_shape}; expected {ndim} axes.")
    if x.ndim == 0 or x.shape[-1] != weight_shape[-1]:
        raise OperandError(f"The input has shape {x.shape}, but the weight takes {weight_shape[-1]} features.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise OperandError(f"The input has dtype {x.dtype}; expected a float dtype.")
