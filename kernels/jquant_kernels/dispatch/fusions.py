"""The small operations of a block, in one kernel where a backend has one.

XLA on a CPU runs a norm or a rotation as several tasks, which take a fifth of a decode step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels import reference
from jquant_kernels.backend import Backend, Declined, Kernel, MayRound
from jquant_kernels.dispatch import calls, selection, selfcheck
from jquant_kernels.dispatch.attention import append, check_append
from jquant_kernels.dispatch.backends import get_backend, is_on_hardware, resolve_backend
from jquant_kernels.dispatch.dense import ROUNDED_DTYPES, may_round, product
from jquant_kernels.dispatch.operands import Activations, as_int32, check_floats, check_quantized, row_marks
from jquant_kernels.dispatch.transforms import Operation, batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.keyvalues import KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation


@functools.partial(jax.jit, static_argnames=("dtype", "backend"))
def normalize(x: jax.Array, norm: Normalization, *, dtype: DTypeLike = jnp.float32, backend: str = "auto") -> jax.Array:
    """Normalizes the last axis of `x` in float32, and gives `dtype`."""
    check_floats(x=x, result=jax.ShapeDtypeStruct((), dtype))
    if x.ndim == 0 or any(leaf.shape != x.shape[-1:] for leaf in jax.tree.leaves(norm)):
        raise OperandError(f"A norm's scale and bias must have shape {x.shape[-1:]} for an input of shape {x.shape}.")

    def plain(rows: jax.Array, norm: Normalization) -> jax.Array:
        return reference.normalize(rows, norm).astype(dtype)

    rows = _rows(x)
    return _fused(backend, lambda own: own.normalize(rows, norm, dtype), plain, [rows], norm).reshape(x.shape)


@functools.partial(jax.jit, static_argnames=("nonlinearity", "dtype", "backend"))
def activate(
    x: jax.Array, nonlinearity: Nonlinearity, *, dtype: DTypeLike = jnp.float32, backend: str = "auto"
) -> jax.Array:
    """The activation function along the last axis of `x`, computed in float32 and given in `dtype`."""
    check_floats(x=x, result=jax.ShapeDtypeStruct((), dtype))
    if x.ndim == 0 or x.shape[-1] % nonlinearity.parts:
        raise OperandError(f"The input has shape {x.shape}, whose rows do not suit {nonlinearity}.")

    def plain(rows: jax.Array) -> jax.Array:
        return reference.activate(rows, nonlinearity).astype(dtype)

    rows = _rows(x)
    result = _fused(backend, lambda own: own.activate(rows, nonlinearity, dtype), plain, [rows])
    return result.reshape(*x.shape[:-1], result.shape[1])


@functools.partial(jax.jit, static_argnames=("nonlinearity", "activations"))
def fused_matmul(
    x: jax.Array,
    weight: QArray,
    bias: jax.Array | None = None,
    *,
    nonlinearity: Nonlinearity | None = None,
    residual: jax.Array | None = None,
    activations: Activations = "auto",
    needed: jax.Array | None = None,
) -> jax.Array:
    """`residual + matmul(activate(x, nonlinearity), weight, bias)`, leaving out what is None.

    Args:
        needed: a boolean for each row of `x`. Where it is false, a kernel may save the work and give zeros.
    """
    check_quantized("weight", weight)
    check_floats(x=x, **({} if residual is None else {"residual": residual}))
    shape, backend = (*x.shape[:-1], weight.shape[0]), weight.layout.backend
    if residual is not None and residual.shape != shape:
        raise OperandError(f"The residual has shape {residual.shape}, but the product has {shape}.")

    def stepwise(x: jax.Array, residual: jax.Array | None, _: Any, weight: QArray, bias: jax.Array | None) -> jax.Array:
        x = x if nonlinearity is None else activate(x, nonlinearity, dtype=x.dtype, backend=backend)
        return _rows(product(_sequences(x, shape), weight, bias, activations, residual=residual))

    def kernel(own: Backend) -> Kernel:
        if weight.order is not None or activations in ROUNDED_DTYPES or result.dtype != x.dtype:
            raise Declined("something else happens between the steps")
        rounds = may_round(weight, activations, len(_rows(x)), shape)
        fused = own.fused_matmul(_rows(x), weight, nonlinearity, rounds)
        _require_kernel(_rows(x), weight, bias, rounds)
        return fused

    residual = None if residual is None else _rows(residual).astype(jnp.result_type(residual, x))
    rows = [_rows(x), residual, row_marks(needed, x)]
    # The steps check the operands.
    result = jax.eval_shape(stepwise, *rows, weight, bias)
    return _fused(backend, kernel, stepwise, rows, weight, bias).reshape(shape)


@functools.partial(jax.jit, static_argnames="nonlinearity")
def feed_forward(
    x: jax.Array,
    up: QArray,
    down: QArray,
    nonlinearity: Nonlinearity,
    *,
    up_bias: jax.Array | None = None,
    down_bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    needed: jax.Array | None = None,
) -> jax.Array:
    """`fused_matmul` of `matmul(x, up, up_bias)` and `down`, both with "auto" activations."""

    def in_steps(x: jax.Array, residual: jax.Array | None, needed: jax.Array | None, *layers: Any) -> jax.Array:
        hidden = fused_matmul(x, *layers[:2], needed=needed)
        return fused_matmul(hidden, *layers[2:], nonlinearity=nonlinearity, residual=residual, needed=needed)

    def stepwise(rows: jax.Array, residual: jax.Array | None, needed: jax.Array | None, *layers: Any) -> jax.Array:
        rows, residual = jax.tree.map(lambda each: _sequences(each, x.shape), (rows, residual))
        return _rows(in_steps(rows, residual, None if needed is None else needed.reshape(rows.shape[:-1]), *layers))

    def kernel(own: Backend) -> Kernel:
        if up.layout != down.layout or up.order is not None or down.order is not None or result.dtype != x.dtype:
            raise Declined("something else happens between the steps")
        if may_round(up, "auto", len(rows[0]), x.shape) is not True:
            raise Declined("the steps would round otherwise")
        fused = own.feed_forward(rows[0], up, down, nonlinearity)
        for weight, bias in ((up, up_bias), (down, down_bias)):
            _require_kernel(jnp.empty((len(rows[0]), weight.shape[1]), x.dtype), weight, bias, True)
        return fused

    layers = (up, up_bias, down, down_bias)
    # The steps check the operands.
    result = jax.eval_shape(in_steps, x, residual, needed, *layers)
    residual = None if residual is None else _rows(residual).astype(result.dtype)
    rows: list[Any] = [_rows(x), residual, row_marks(needed, x)]
    return _fused(up.layout.backend, kernel, stepwise, rows, *layers).reshape(result.shape)


def split_heads(
    heads: jax.Array,
    kv_heads: int,
    rotation: Rotation | None = None,
    cache: KeyValues | None = None,
    starts: jax.Array | None = None,
    *,
    backend: str = "auto",
) -> tuple[jax.Array, KeyValues]:
    """What `attention` takes, from query, key and value heads side by side, `[B, T, H + 2 * kv_heads, head_dim]`.

    Queries and keys are rotated. Keys and values are appended to `cache` at `starts`, or else get new buffers.
    """
    return _split_heads(
        heads, kv_heads, rotation, cache, None if starts is None else as_int32("starts", starts), backend
    )


@functools.partial(jax.jit, static_argnames=("kv_heads", "backend"))
def _split_heads(
    heads: jax.Array,
    kv_heads: int,
    rotation: Rotation | None,
    cache: KeyValues | None,
    starts: jax.Array | None,
    backend: str,
) -> tuple[jax.Array, KeyValues]:
    check_floats(heads=heads)
    if heads.ndim != 4 or not 0 < 2 * kv_heads < heads.shape[2] or (cache is None) != (starts is None):
        raise OperandError(f"Expected more than {2 * kv_heads} heads in {heads.shape}, and `starts` with any cache.")
    if rotation is not None:
        shape = (*heads.shape[:2], min([*rotation.cos.shape[-1:], heads.shape[3] // 2]))
        if {rotation.cos.shape, rotation.sin.shape} - {shape, (1, *shape[1:])}:
            raise OperandError(f"A rotation of shape {rotation.cos.shape} does not fit heads of shape {heads.shape}.")
        rotation = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape), rotation)
    if cache is not None and starts is not None:
        new = (*heads.shape[:2], kv_heads, heads.shape[3])
        check_append(cache, new, new, starts.shape)

    def stepwise(heads: jax.Array, rotation: Rotation | None, cache: KeyValues | None, starts: Any) -> Any:
        turned, values = jnp.split(heads, [heads.shape[2] - kv_heads], axis=2)
        turned = turned if rotation is None else reference.rotate(turned, rotation)
        queries, keys = jnp.split(turned, [turned.shape[2] - kv_heads], axis=2)
        if cache is None:
            return queries, KeyValues.of(keys, values)
        return queries, append(cache, keys, values, starts, backend=backend)

    operands = [heads, rotation, cache, starts]
    return _fused(backend, lambda own: own.split_heads(heads, kv_heads, rotation, cache), stepwise, operands)


def take(table: jax.Array, ids: jax.Array, dtype: DTypeLike, *, backend: str = "auto") -> jax.Array:
    """`lookup` for a float table, or a stack of matrices, without a widened copy of it."""
    return _take(table, as_int32("ids", ids), jnp.dtype(dtype), backend)


@functools.partial(jax.jit, static_argnames=("dtype", "backend"))
def _take(table: jax.Array, ids: jax.Array, dtype: np.dtype, backend: str) -> jax.Array:
    check_floats(table=table, result=jax.ShapeDtypeStruct((), dtype))
    if table.ndim < 2 or len(table) == 0:
        raise OperandError(f"The table has shape {table.shape}; expected at least 2 axes and a row.")
    in_range = jnp.clip(ids, 0, len(table) - 1)
    rows = _fused(backend, lambda own: own.take(table), lambda ids, table: table[ids], [in_range.ravel()], table)
    is_found = (in_range == ids).reshape(-1, *[1] * (table.ndim - 1))
    return jnp.where(is_found, rows.astype(dtype), jnp.nan).reshape(*ids.shape, *table.shape[1:])


def _fused(wanted: str, find: Callable[[Backend], Kernel], stepwise: Operation, rows: list[Any], *shared: Any) -> Any:
    """`rows` are the operands that lead with the batch."""
    name = resolve_backend(wanted)
    try:
        backend = get_backend(name)
        if selection.is_recording() or any(leaf.size == 0 for leaf in jax.tree.leaves(rows)):
            raise Declined("there is nothing to run")
        found = find(backend)
    except Declined:
        return stepwise(*rows, *shared)
    call = calls.Fusion(backend=name, operands=(*rows, *shared), kernel=found, steps=stepwise, row_operands=len(rows))
    if is_on_hardware(name) and selfcheck.fault(call, found):
        return stepwise(*rows, *shared)
    kernel = functools.partial(selection.launch, backend, found, stepwise)
    return differentiated_as(batched_by_rows(kernel, len(rows)), stepwise)(*rows, *shared)


def _require_kernel(x: jax.Array, weight: QArray, bias: jax.Array | None, rounds: MayRound) -> None:
    operands = (x, weight, None, bias)
    call = calls.Matmul(backend=weight.layout.backend, operands=operands, dtype=x.dtype, may_round=rounds)
    if selection.choose(call).kernel.name == selection.XLA:
        raise Declined("a tuning table leaves this product to XLA")


def _sequences(rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Gives rows back the tokens of `shape`, on which `may_round` depends."""
    return rows.reshape(-1, shape[1], rows.shape[1]) if len(shape) > 2 and rows.size else rows


def _rows(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x[None], 0, -1)
