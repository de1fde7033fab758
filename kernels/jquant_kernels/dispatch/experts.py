"""The matmul of a mixture of experts, which reads only the experts that were chosen."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels import reference
from jquant_kernels.dispatch import calls, fallbacks, selection
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.dispatch.dense import ROUNDED_DTYPES, float_matmul, may_round
from jquant_kernels.dispatch.fusions import take
from jquant_kernels.dispatch.operands import Activations, as_int32, check_floats, check_product, row_marks
from jquant_kernels.dispatch.routing import in_tiles, rows_per_tile
from jquant_kernels.dispatch.transforms import batched_by_rows, differentiated_as
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import PORTABLE, QArray


def expert_matmul(
    x: jax.Array,
    weight: QArray | jax.Array,
    experts: jax.Array,
    *,
    activations: Activations = "auto",
    backend: str = "auto",
    needed: jax.Array | None = None,
) -> jax.Array:
    """Multiplies each row of `x` `[..., K]` by the matrix of `weight` `[E, N, K]` that `experts` `[...]` names.

    An expert that does not exist gives a row of NaN. `activations` is as for `matmul`, and a float weight ignores it.
    `backend` is for a float weight, since a `QArray` knows its own. `needed` is as for `fused_matmul`.
    """
    return _expert_matmul(x, weight, as_int32("experts", experts), needed, activations, backend)


@functools.partial(jax.jit, static_argnames=("activations", "backend"))
def _expert_matmul(
    x: jax.Array,
    weight: QArray | jax.Array,
    experts: jax.Array,
    needed: jax.Array | None,
    activations: Activations,
    backend: str,
) -> jax.Array:
    if not isinstance(weight, QArray):
        check_floats(weight=weight)
    check_product(x, weight.shape, ndim=3, activations=activations)
    if experts.shape != x.shape[:-1]:
        raise OperandError(f"experts has shape {experts.shape}; expected {x.shape[:-1]}, one for each row of x.")
    shape, needed = (*experts.shape, weight.shape[1]), row_marks(needed, x)
    if x.size == 0:
        return jnp.zeros(shape, x.dtype)
    rows, experts = x.reshape(-1, x.shape[-1]), experts.reshape(-1)
    in_range = jnp.clip(experts, 0, weight.shape[0] - 1)
    if isinstance(weight, QArray) and weight.order is not None:
        rows = jnp.take_along_axis(rows, weight.order[in_range], axis=1)
        weight = dataclasses.replace(weight, order=None)

    def kernel(tiles: jax.Array, tile_experts: jax.Array, weight: QArray | jax.Array) -> jax.Array:
        if not isinstance(weight, QArray):
            return lax.map(lambda pair: _float_tile(pair[0], pair[1], weight, backend), (tiles, tile_experts))
        scale: jax.Array | int = 1
        if activations in ROUNDED_DTYPES:
            # Every float dtype holds the codes exactly, and a power of two keeps their float16 sums in range.
            codes, scale = reference.round_rows(tiles, ROUNDED_DTYPES[activations])
            tiles, scale = codes.astype(tiles.dtype) / 128, scale * 128
        operands, rounds = (
            (tiles, weight, tile_experts),
            may_round(weight, activations, tiles.shape[0] * tiles.shape[1], shape),
        )
        call = calls.TiledMatmul(backend=weight.layout.backend, operands=operands, may_round=rounds)
        return (selection.run(call) * scale).astype(tiles.dtype)

    def multiply(tiles: jax.Array, weight: QArray | jax.Array, tile_experts: jax.Array) -> jax.Array:
        return batched_by_rows(kernel, 2)(tiles, tile_experts, weight)

    tile_rows = 1 if _kernel_sorts(weight) else rows_per_tile(len(rows), weight.shape[0])
    product = functools.partial(in_tiles, differentiated_as(multiply, fallbacks.tiled_matmul), tile_rows, rows, weight)
    if needed is not None and _kernel_sorts(weight):
        result = jnp.where(needed[:, None], product(jnp.where(needed, in_range, -1)), 0)
    else:
        result = product(in_range)
    return jnp.where((in_range == experts)[:, None], result, jnp.nan).reshape(shape)


def _kernel_sorts(weight: QArray | jax.Array) -> bool:
    return isinstance(weight, QArray) and weight.layout != PORTABLE and get_backend(weight.layout.backend).sorts_experts


def _float_tile(tile: jax.Array, expert: jax.Array, weight: jax.Array, backend: str) -> jax.Array:
    return float_matmul(tile, take(weight, expert, weight.dtype, backend=backend), transposed=True, backend=backend)
