"""Matrix products and row lookup."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels import reference
from jquant_kernels.backend import MayRound
from jquant_kernels.dispatch import calls, selection
from jquant_kernels.dispatch.backends import get_backend, resolve_backend, to_input_order, unpack
from jquant_kernels.dispatch.operands import (
    OPTIONAL_ROUNDING,
    Activations,
    as_int32,
    check_floats,
    check_product,
    check_quantized,
)
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import QArray

ROUNDED_DTYPES = {"int8": jnp.int8, "fp8": jnp.float8_e4m3fn}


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
        activations: "auto" lets CPU kernels round `x` to int8 in small groups, or `x` and the weight to bfloat16.
            "precise" lets them round `x` to int16, and "float" forbids both. "int8" and "fp8" round each row of `x` on
            every backend.
        input_scale: for "int8" and "fp8", one scale or one for each row `[..., 1]`, in place of the usual one.
    """
    return product(x, weight, bias, activations, input_scale)


def product(
    x: jax.Array,
    weight: QArray,
    bias: jax.Array | None,
    activations: Activations,
    input_scale: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`matmul`, plus any `residual` `[rows, N]` of a dtype that is at least as wide as that of `x`."""
    check_quantized("weight", weight)
    check_product(x, weight.shape, ndim=2, activations=activations)
    if bias is not None:
        check_floats(bias=bias)
        if bias.shape != weight.shape[:1]:
            raise OperandError(f"The bias has shape {bias.shape}, but the weight has {weight.shape[0]} outputs.")
    if input_scale is not None:
        check_floats(input_scale=input_scale)
        if activations not in ROUNDED_DTYPES:
            raise OperandError(f"input_scale needs activations 'int8' or 'fp8', not {activations!r}.")
        per_row = (*x.shape[:-1], 1)
        if input_scale.size != 1 and input_scale.shape != per_row:
            raise OperandError(f"input_scale has shape {input_scale.shape}; expected one number or {per_row}.")
        input_scale = jnp.broadcast_to(input_scale.reshape(-1, 1), (math.prod(per_row), 1))
    dtype, shape, backend = x.dtype, (*x.shape[:-1], weight.shape[0]), weight.layout.backend
    if x.size == 0:
        return jnp.zeros(shape, dtype if residual is None else residual.dtype)

    def kernel(x: jax.Array, input_scale: Any, residual: Any, weight: QArray, bias: jax.Array | None) -> jax.Array:
        x_scale = None
        if activations in ROUNDED_DTYPES:
            x, x_scale = reference.round_rows(x, ROUNDED_DTYPES[activations], input_scale)
        terms, rounds = jax.tree.leaves(residual), may_round(weight, activations, len(x), shape)
        inside, outside = (terms, []) if backend != "reference" and get_backend(backend).adds_residuals else ([], terms)
        call = calls.Matmul(
            backend=backend, operands=(x, weight, x_scale, bias, *inside), dtype=dtype, may_round=rounds
        )
        return sum(outside, selection.run(call))

    def equivalent(x: jax.Array, _: Any, residual: Any, weight: QArray, bias: jax.Array | None) -> jax.Array:
        return sum(jax.tree.leaves(residual), reference.matmul(x, unpack(weight), None, bias, dtype))

    rows, weight = x.reshape(-1, x.shape[-1]), jax.lax.stop_gradient(weight)
    if weight.order is not None:
        rows, weight = rows[:, weight.order], dataclasses.replace(weight, order=None)
    multiply = differentiated_as(batched_by_rows(kernel, 3), equivalent)
    return multiply(rows, input_scale, residual, weight, bias).reshape(shape)


def may_round(weight: QArray, activations: Activations, rows: int, shape: tuple[int, ...]) -> MayRound:
    """`shape` is that of the caller's input. With more than two axes, its second counts a sequence's tokens."""
    if weight.layout.backend != "cpu" or activations not in OPTIONAL_ROUNDING:
        return False
    if activations == "precise":
        return "int16"
    return get_backend("cpu").rounds_to_bfloat16(weight, rows, max(shape[1], 1) if len(shape) > 2 else 1) or "int8"


@functools.partial(jax.jit, static_argnames=("transposed", "backend"))
def float_matmul(x: jax.Array, weight: jax.Array, *, transposed: bool = False, backend: str = "auto") -> jax.Array:
    """`x @ weight` for a float matrix `[K, N]`, or `[N, K]` if `transposed`, without a widened copy of it."""
    check_floats(weight=weight)
    check_product(x, weight.shape if transposed else weight.shape[::-1], ndim=2)

    def call(x: jax.Array, weight: jax.Array) -> calls.Call:
        return calls.FloatMatmul(backend=resolve_backend(backend), operands=(x, weight), transposed=transposed)

    rows = jax.lax.collapse(x[None], 0, -1)
    unbatched = call(rows, weight).abstract()
    if x.size == 0 or selection.record(unbatched) or not selection.has_kernels(unbatched):
        return unbatched.fallback(x, weight)
    kernel = batched_by_rows(lambda x, weight: selection.run(call(x, weight)), 1)
    return differentiated_as(kernel, unbatched.fallback)(rows, weight).reshape(*x.shape[:-1], -1)


def lookup(table: QArray, ids: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Rows `[..., K]` of `table` `[N, K]`. An id outside the table gives a row of NaN."""
    check_quantized("table", table)
    if table.ndim != 2:
        raise OperandError(f"The table has shape {table.shape}; expected 2 axes.")
    result = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(dtype))
    check_floats(result=result)
    return _lookup(table, as_int32("ids", ids), result.dtype)


@functools.partial(jax.jit, static_argnames="dtype")
def _lookup(table: QArray, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    shape, ids = (*ids.shape, table.shape[1]), ids.reshape(-1)
    if ids.size == 0:
        return jnp.zeros(shape, dtype)

    def kernel(ids: jax.Array, table: QArray) -> jax.Array:
        return selection.run(calls.Lookup(backend=table.layout.backend, operands=(table, ids), dtype=dtype))

    in_range = jnp.clip(ids, 0, table.shape[0] - 1)
    rows = batched_by_rows(kernel, 1)(in_range, jax.lax.stop_gradient(dataclasses.replace(table, order=None)))
    return jnp.where((in_range == ids)[:, None], to_input_order(rows, table.order), jnp.nan).reshape(shape)
