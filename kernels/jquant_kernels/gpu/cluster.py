"""Adds up the sums of the blocks that split K, inside the launch that computed them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.target import Ref, Target, load, plgpu, swizzled
from jquant_kernels.gpu.tensor_cores import SUMS

SPLIT = "split"


def barriers(target: Target, splits: int, parts: int) -> tuple[Any, Any]:
    """What `add_up` needs allocated for the whole kernel, if each block has `parts` arrays of sums."""
    everyone = plgpu.ClusterBarrier(collective_axes=(SPLIT,))
    return everyone, everyone if target.interpret else plgpu.Barrier(num_arrivals=(splits - 1) * parts)


def add_up(
    sums: Sequence[jax.Array],
    splits: int,
    barriers: tuple[Ref, Ref],
    finish: Callable[[list[jax.Array]], None],
    stand_in: Ref | None,
) -> None:
    """Calls `finish` in the cluster's first block with the totals of the float32 `sums`, added in a fixed order.

    The other blocks write straight into its shared memory. The interpreter cannot, so there they meet in `stand_in`,
    global memory of shape `[(splits - 1) * len(sums), 64, columns]`.
    """
    (is_free, has_arrived), split = barriers, lax.axis_index(SPLIT)

    def exchange(inbox: Ref) -> None:
        # The inbox takes the place of the pipeline's buffers, which the first block may still be reading.
        plgpu.barrier_arrive(is_free)
        plgpu.barrier_wait(is_free)

        @pl.when(split > 0)
        def _() -> None:
            for index, part in enumerate(sums):
                slot = inbox.at[(split - 1) * len(sums) + index]
                if stand_in is None:
                    plgpu.async_store_smem(part, slot, has_arrived, cluster_idx=0, cluster_dim=SPLIT, optimized=False)
                else:
                    slot[...] = part

        if stand_in is not None:
            plgpu.barrier_arrive(has_arrived)
            pl.when(split > 0)(lambda: plgpu.barrier_wait(has_arrived))

        @pl.when(split == 0)
        def _() -> None:
            def add(other: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
                return [total + load(inbox.at[other * len(sums) + index], SUMS) for index, total in enumerate(totals)]

            plgpu.barrier_wait(has_arrived)
            finish(lax.fori_loop(0, splits - 1, add, list(sums), unroll=sums[0].shape[1] <= 16))

    if stand_in is not None:
        return exchange(stand_in)
    shape = ((splits - 1) * len(sums), *sums[0].shape)
    return pl.run_scoped(exchange, plgpu.SMEM(shape, jnp.float32, transforms=swizzled(shape[-1], jnp.float32)))
