"""Products on tensor cores: `wgmma` on Hopper and `mma` elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.registers import Held, filled, join
from jquant_kernels.gpu.target import Ref, Target, load, plgpu

# Both instructions leave their sums in this layout.
SUMS = plgpu.Layout.WGMMA
PER_ROW = SUMS.reduce(1)
PER_COLUMN = SUMS.reduce(0)


def left_layout(target: Target, dtype: np.dtype) -> Any:
    if not target.has_wgmma:
        return plgpu.Layout.MMA_LHS(dtype)
    return plgpu.Layout.WGMMA_8BIT if dtype.itemsize == 1 else plgpu.Layout.WGMMA


def as_left(target: Target, sums: jax.Array) -> jax.Array:
    """A 16-bit array in the layout of sums, as a left operand."""
    return sums if target.has_wgmma else join(target, [Held(sums, SUMS)], left_layout(target, sums.dtype))


def zero_sums(columns: int, dtype: Any = jnp.float32) -> jax.Array:
    return filled((64, columns), 0, dtype, SUMS)


def broadcast(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    """Repeats a vector that runs along `axis` of the sums `like`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, like.shape, (axis,)), SUMS)


def multiply_add(
    target: Target,
    sums: Sequence[jax.Array],
    lefts: Sequence[jax.Array | Ref],
    right: Ref,
    when_issued: Callable[[], None] = lambda: None,
) -> list[jax.Array]:
    """`sums[i] + lefts[i] @ right`, where references are to swizzled shared memory. Returns when all is read."""
    # Before jax 0.12 the interpreter runs `wgmma` only on shared memory, and it never runs `mma`.
    if target.interpret and not (target.has_wgmma and jax.__version_info__ >= (0, 12)):
        shared = right[...]
        when_issued()
        return [
            total + jnp.dot(left[...].astype(total.dtype), shared.astype(total.dtype), precision=lax.Precision.HIGHEST)
            for total, left in zip(sums, lefts, strict=True)
        ]
    if not target.has_wgmma:
        when_issued()
        return _mma(target, list(sums), lefts, right)

    def issue(accumulators: Sequence[Ref]) -> None:
        for accumulator, left in zip(accumulators, lefts, strict=True):
            plgpu.wgmma(accumulator, left, right)
        when_issued()

    return pl.run_state(issue)([plgpu.ACC.init(total) for total in sums])


def _mma(target: Target, sums: list[jax.Array], lefts: Sequence[jax.Array | Ref], right: Ref) -> list[jax.Array]:
    """Here the right operand passes through registers too, so it is taken a few rows at a time."""
    depth, columns = right.shape
    rows = 64 if columns <= 64 else 16
    for start in range(0, depth, rows):
        part = slice(start, min(start + rows, depth))
        shared = load(right.at[part, :], plgpu.Layout.MMA_RHS(right.dtype), optimized=True)
        for index, left in enumerate(lefts):
            if isinstance(left, jax.Array):
                held = left[:, part]
            else:
                held = load(left.at[:, part], left_layout(target, right.dtype), optimized=True)
            sums[index] = plgpu.mma(sums[index], held, shared)
    return sums
