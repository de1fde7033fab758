"""Products on tensor cores: `wgmma` on Hopper and `mma` elsewhere, with the left operand in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.registers import filled
from jquant_kernels.gpu.target import Ref, Target, load, plgpu

# Both instructions leave their sums in this layout.
SUMS = plgpu.Layout.WGMMA
PER_ROW = SUMS.reduce(1)
PER_COLUMN = SUMS.reduce(0)


def left_layout(target: Target, dtype: np.dtype) -> Any:
    if not target.has_wgmma:
        return plgpu.Layout.MMA_LHS(dtype)
    return plgpu.Layout.WGMMA_8BIT if dtype.itemsize == 1 else plgpu.Layout.WGMMA


def zero_sums(columns: int, dtype: Any = jnp.float32) -> jax.Array:
    return filled((64, columns), 0, dtype, SUMS)


def broadcast(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    """Repeats a vector that runs along `axis` of the sums `like`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, like.shape, (axis,)), SUMS)


def multiply_add(
    target: Target,
    sums: Sequence[jax.Array],
    lefts: Sequence[jax.Array],
    right: Ref,
    when_issued: Callable[[], None] = lambda: None,
) -> list[jax.Array]:
    """`sums[i] + lefts[i] @ right`, for `right` in swizzled shared memory. All reads are over when this returns."""
    # Before jax 0.12 the interpreter runs `wgmma` only on shared memory, and it never runs `mma`.
    if target.interpret and not (target.has_wgmma and jax.__version_info__ >= (0, 12)):
        shared = right[...]
        when_issued()
        return [
            total + jnp.dot(left.astype(total.dtype), shared.astype(total.dtype), precision=lax.Precision.HIGHEST)
            for total, left in zip(sums, lefts, strict=True)
        ]
    if not target.has_wgmma:
        shared = load(right, plgpu.Layout.MMA_RHS(right.dtype), optimized=True)
        when_issued()
        return [plgpu.mma(total, left, shared) for total, left in zip(sums, lefts, strict=True)]

    def issue(accumulators: Sequence[Ref]) -> None:
        for accumulator, left in zip(accumulators, lefts, strict=True):
            plgpu.wgmma(accumulator, left, right)
        when_issued()

    return pl.run_state(issue)([plgpu.ACC.init(total) for total in sums])
