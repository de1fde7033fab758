"""Streams windows of global memory through a ring of buffers in shared memory, ahead of their use.

Unlike Pallas' own pipelines, this one starts its copies before the caller's set-up, runs one body with or without a
copying warpgroup, and does not unroll its last steps on GPUs that copy with `cp.async`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.target import Ref, Target, plgpu

WARPGROUP = "warpgroup"
# `loop(body, carry)` runs `carry = body(step, buffers, carry)` for every step and gives the last carry.
type Loop = Callable[[Callable[[jax.Array, Any, Any], Any], Any], Any]


@dataclasses.dataclass(frozen=True)
class Stream:
    """`windows(step)` is what a step reads: one window for all workers, or one for each.

    Only a swizzled window may overhang its array, and only with TMA.
    """

    windows: Callable[[jax.Array], list[Ref]]
    transforms: tuple[Any, ...] = ()


def stream(
    target: Target,
    streams: Any,
    first: jax.Array,
    end: jax.Array,
    work: Callable[[Loop], Any],
    *,
    stages: int,
    workers: int = 1,
) -> Any:
    """Calls `work(loop)`, whose loop sees the tree `streams` as buffers for each step from `first` up to `end`.

    One worker issues its own copies, and its result is returned. For two workers, a third
    warpgroup copies. A body must have finished reading its buffers when it returns.
    """
    leaves, tree = jax.tree.flatten(streams)
    samples = [leaf.windows(first) for leaf in leaves]
    copies = sum(map(len, samples))
    rings = [
        plgpu.SMEM((stages, len(windows), *windows[0].shape), windows[0].dtype, transforms=leaf.transforms)
        for leaf, windows in zip(leaves, samples, strict=True)
    ]

    def scoped(rings: list[Ref], full: Ref = None, empty: Ref = None) -> Any:
        def fetch(step: jax.Array, slot: jax.Array) -> None:
            for leaf, ring in zip(leaves, rings, strict=True):
                fills = target.has_tma and leaf.transforms
                mode = plgpu.OOBFillMode.ZEROS if fills else plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                barrier = None if full is None else full.at[slot]
                for index, window in enumerate(leaf.windows(step)):
                    plgpu.copy_gmem_to_smem(window, ring.at[slot, index], barrier, oob_mode=mode)

        def each_step(body: Callable[[jax.Array, jax.Array, Any], Any], carry: Any) -> Any:
            def advance(step: jax.Array, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
                slot, carry = state
                return jnp.where(slot == stages - 1, 0, slot + 1), body(step, slot, carry)

            return lax.fori_loop(first, end, advance, (jnp.int32(0), carry))[1]

        def refill(step: jax.Array, slot: jax.Array) -> None:
            @pl.when(step + stages < end)
            def _() -> None:
                if empty is not None:
                    plgpu.barrier_wait(empty.at[slot])
                fetch(step + stages, slot)

        def loop(body: Callable[[jax.Array, Any, Any], Any], carry: Any) -> Any:
            def one(step: jax.Array, slot: jax.Array, carry: Any) -> Any:
                if full is None:
                    # `cp.async` counts the copies that may stay in flight; near the end there are none to count.
                    later = (stages - 1) * copies
                    lax.cond(
                        step + stages <= end, lambda: plgpu.wait_gmem_to_smem(later), lambda: plgpu.wait_gmem_to_smem(0)
                    )
                else:
                    plgpu.barrier_wait(full.at[slot])
                buffers = [ring.at[slot, lax.axis_index(WARPGROUP) if ring.shape[1] > 1 else 0] for ring in rings]
                carry = body(step, jax.tree.unflatten(tree, buffers), carry)
                if full is not None:
                    plgpu.commit_smem()
                if empty is None:
                    refill(step, slot)
                else:
                    pl.when(step + stages < end)(lambda: plgpu.barrier_arrive(empty.at[slot]))
                return carry

            return each_step(one, carry)

        def start() -> None:
            pl.loop(jnp.int32(0), jnp.minimum(end - first, stages))(lambda slot: fetch(first + slot, slot))

        def as_copier() -> None:
            plgpu.set_max_registers(40, action="decrease")
            start()
            each_step(lambda step, slot, _: refill(step, slot), None)

        def as_worker() -> None:
            plgpu.set_max_registers(232, action="increase")
            work(loop)

        if workers > 1:
            return lax.cond(lax.axis_index(WARPGROUP) == workers, as_copier, as_worker)
        start()
        return work(loop)

    barriers = [plgpu.Barrier(num_arrivals=copies, num_barriers=stages)] if target.copies_with_tma else []
    if workers == 1:
        return pl.run_scoped(scoped, rings, *barriers)
    empty = plgpu.Barrier(num_arrivals=workers, num_barriers=stages)
    return pl.run_scoped(scoped, rings, *barriers, empty, collective_axes=WARPGROUP)
