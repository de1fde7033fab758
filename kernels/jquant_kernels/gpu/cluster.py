"""Adds up the sums of the blocks that split K, inside the launch that computed them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.layout import SLAB
from jquant_kernels.gpu.registers import Held, join
from jquant_kernels.gpu.target import Ref, Target, load, plgpu, swizzled
from jquant_kernels.gpu.tensor_cores import SUMS

SPLIT = "split"


def barriers(target: Target, splits: int) -> tuple[Any, Any]:
    """What `add_up` needs allocated for the whole kernel."""
    everyone = plgpu.ClusterBarrier(collective_axes=(SPLIT,))
    return everyone, everyone if target.interpret else plgpu.Barrier(num_arrivals=splits - 1)


def add_up(
    target: Target,
    sums: Sequence[jax.Array],
    splits: int,
    barriers: tuple[Ref, Ref],
    finish: Callable[[list[jax.Array]], None],
    stand_in: Ref | None,
) -> None:
    """Calls `finish` in the cluster's first block with the totals of each slab's `sums`, added in a fixed order.

    The other blocks write straight into its shared memory. The interpreter cannot, so there they meet in `stand_in`,
    global memory of shape `[splits - 1, 64 * len(sums), tokens]`.
    """
    (is_free, has_arrived), split = barriers, lax.axis_index(SPLIT)
    # Each store to another block costs a memory fence, so all slabs go in one.
    joined = join(target, [Held(part, SUMS) for part in sums], SUMS)

    def exchange(inbox: Ref) -> None:
        # The inbox takes the place of the pipeline's buffers, which the first block may still be reading.
        plgpu.barrier_arrive(is_free)
        plgpu.barrier_wait(is_free)

        @pl.when(split > 0)
        def _send() -> None:
            slot = inbox.at[split - 1]
            if stand_in is None:
                plgpu.async_store_smem(joined, slot, has_arrived, cluster_idx=0, cluster_dim=SPLIT, optimized=False)
            else:
                slot[...] = joined
                plgpu.barrier_arrive(has_arrived)
                plgpu.barrier_wait(has_arrived)

        @pl.when(split == 0)
        def _receive() -> None:
            def add(other: jax.Array, total: jax.Array) -> jax.Array:
                return total + load(inbox.at[other], SUMS)

            if stand_in is not None:
                plgpu.barrier_arrive(has_arrived)
            plgpu.barrier_wait(has_arrived)
            total = lax.fori_loop(0, splits - 1, add, joined, unroll=joined.shape[1] <= 16)
            finish([total[start : start + SLAB] for start in range(0, len(total), SLAB)])

    if stand_in is not None:
        return exchange(stand_in)
    transforms = swizzled(joined.shape[1], jnp.float32)
    return pl.run_scoped(exchange, plgpu.SMEM((splits - 1, *joined.shape), jnp.float32, transforms=transforms))
