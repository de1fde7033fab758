"""The matmul kernel, for decode, prefill and experts.

It computes the transposed product: weights are the tensor cores' left operand, which may come from registers, and the
tokens are the narrow side, which may be as few as 8.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels import reference
from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.gpu import cluster, dequantize, rowwise, tables
from jquant_kernels.gpu.cluster import SPLIT
from jquant_kernels.gpu.dequantize import Reader, Slab
from jquant_kernels.gpu.layout import CHUNK, SLAB
from jquant_kernels.gpu.pipeline import WARPGROUP, Loop, Stream, stream
from jquant_kernels.gpu.registers import prefetch
from jquant_kernels.gpu.target import Ref, load, plgpu, swizzled, tma_row_multiple
from jquant_kernels.gpu.tensor_cores import PER_COLUMN, PER_ROW, broadcast, multiply_add, zero_sums
from jquant_kernels.gpu.tiles import Problem, Tiles
from jquant_kernels.qarray import QArray

_BLOCK = "block"
# Eight rows of a slab's outputs, with sixteen neighbouring threads to a row.
_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, SLAB), (2, SLAB), (4,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def matmul(
    problem: Problem,
    tiles: Tiles,
    dtype: np.dtype,
    x: jax.Array,
    weight: QArray,
    *,
    x_scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    experts: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`[batches, tokens, N]` for `x` `[batches, tokens, K]`; `x_scale` is `[tokens]` and `experts` is `[batches]`.

    A `residual` `[tokens, N]` is added to the only batch, and gives the result its dtype.
    """
    target, outputs = problem.target, problem.slabs * SLAB
    x = pad_to_multiple(x.astype(problem.operand), CHUNK if target.has_tma else problem.geometry.padded_columns)
    x = pad_to_multiple(x, tma_row_multiple(problem.tokens) if target.has_tma else tiles.tokens, axis=1)
    codes, scale, zero = jax.tree.map(
        lambda leaf: leaf.reshape(-1, leaf.shape[-1]), (weight.codes, weight.scale, weight.zero)
    )
    inputs = {
        "x": dequantize.to_byte_order(x) if problem.operand.itemsize == 1 else x,
        "codes": codes,
        "scale": scale,
        "zero": zero,
        "table": weight.table,
        "x_scale": None if x_scale is None else pad_to_multiple(x_scale, tiles.tokens),
        "bias": None if bias is None else pad_to_multiple(bias, SLAB),
        "experts": experts,
    }
    inputs = {name: array for name, array in inputs.items() if array is not None}
    grid = tiles.grid(problem)
    stored = dtype if tiles.shares == 1 else np.dtype(np.float32)
    results = {"out": jax.ShapeDtypeStruct((tiles.shares, *x.shape[:2], outputs), stored)}
    shape: tuple[int, ...] = (tiles.workers * tiles.slabs, tiles.tokens, SLAB)
    scratch: dict[str, Any] = {"staging": plgpu.SMEM(shape, stored, transforms=swizzled(SLAB, stored))}
    # One flat axis, since CUDA's other two end at 65,535 blocks.
    mesh: dict[str, Any] = {"grid": (math.prod(grid) * tiles.splits,), "grid_names": (_BLOCK,)}
    if tiles.clustered:
        mesh |= {"grid": (math.prod(grid),), "cluster": (tiles.splits,), "cluster_names": (SPLIT,)}
        scratch["cluster_barriers"] = cluster.barriers(target, tiles.splits)
        if target.interpret:
            shape = (math.prod(grid), tiles.splits - 1, tiles.slabs * SLAB, tiles.tokens)
            results["inbox"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    if tiles.workers > 1:
        mesh |= {"num_threads": tiles.workers + 1, "thread_name": WARPGROUP}
        scratch["turns"] = plgpu.Barrier(num_barriers=tiles.workers)

    def body(*refs: Ref, **scratch_refs: Ref) -> None:
        named = dict(zip((*inputs, *results), refs, strict=True))
        _Block(problem, tiles, _Refs(**named, **scratch_refs)).run()

    launch = target.launch(body, "jquant_matmul", out_type=tuple(results.values()), scratch_types=scratch, **mesh)
    shares = launch(*inputs.values())[0]
    result = jax.ShapeDtypeStruct((problem.tokens, weight.shape[-2]), dtype if residual is None else residual.dtype)
    has_terms = tiles.shares > 1 or residual is not None
    if has_terms and problem.batches == 1 and outputs == result.shape[1] and rowwise.suits(target, problem.tokens):
        return rowwise.add_up(target, result, shares[:, 0], residual)[None]
    total = reference.add_slices(shares)[:, : problem.tokens, : weight.shape[-2]]
    return (total if residual is None else total + residual).astype(result.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Refs:
    x: Ref
    codes: Ref
    scale: Ref
    zero: Ref = None
    table: Ref = None
    x_scale: Ref = None
    bias: Ref = None
    experts: Ref = None
    out: Ref = None
    inbox: Ref = None
    staging: Ref = None
    cluster_barriers: Ref = None
    turns: Ref = None


class _Block:
    """What one block of the grid does."""

    def __init__(self, problem: Problem, tiles: Tiles, refs: _Refs) -> None:
        self.problem, self.tiles, self.refs = problem, tiles, refs
        self.target, self.geometry = problem.target, problem.geometry
        # Neighbouring blocks take different tokens, so that they find each other's weights in the cache.
        _, output_blocks, token_blocks = tiles.grid(problem)
        block = lax.axis_index(_BLOCK)
        self.index = block if tiles.clustered else lax.div(block, tiles.splits)
        self.split = lax.axis_index(SPLIT) if tiles.clustered else lax.rem(block, tiles.splits)
        self.tokens = pl.ds(lax.rem(self.index, token_blocks) * tiles.tokens, tiles.tokens)
        rest = lax.div(self.index, token_blocks)
        self.batch = lax.div(rest, output_blocks)
        self.first_slab = lax.rem(rest, output_blocks) * (tiles.workers * tiles.slabs)
        self.worker = lax.axis_index(WARPGROUP) if tiles.workers > 1 else 0
        self.expert: int | jax.Array = 0
        if tiles.overlapped:
            if self.target.is_chained and refs.experts is None:
                self._prefetch()
            self.target.await_previous()
        if refs.experts is not None:
            self.expert = refs.experts[self.batch]

    def _prefetch(self) -> None:
        """The weights that the pipeline starts with. They cannot be read yet: an earlier kernel may be writing them."""
        first, end = self._steps()
        if self.refs.table is not None:
            prefetch(self.target, self.refs.table)

        @pl.loop(first, jnp.minimum(first + self.tiles.stages, end))
        def _(step: jax.Array) -> None:
            for weights in jax.tree.leaves(self._streams()[0]):
                for window in weights.windows(step):
                    prefetch(self.target, window)

    def _steps(self) -> tuple[jax.Array, jax.Array]:
        """The first of this block's steps along K, and their end."""
        steps, splits = self.geometry.padded_columns // self.tiles.step, self.tiles.splits
        return lax.div(self.split * steps, splits), lax.div((self.split + 1) * steps, splits)

    def run(self) -> None:
        pl.when(self.expert >= 0)(self._run_expert)

    def _run_expert(self) -> None:
        tiles, refs = self.tiles, self.refs
        pipeline = functools.partial(
            stream, self.target, self._streams(), *self._steps(), stages=tiles.stages, workers=tiles.workers
        )
        if tiles.clustered:
            inbox = None if refs.inbox is None else refs.inbox.at[self.index]
            cluster.add_up(self.target, pipeline(self._sums), tiles.splits, refs.cluster_barriers, self._store, inbox)
        else:
            pipeline(lambda loop: self._store(self._sums(loop)))

    def _slab(self, place: int | jax.Array) -> jax.Array:
        """The block's slab at `place`. Those past the last repeat it, and are not stored."""
        return jnp.minimum(self.first_slab + place, self.problem.slabs - 1)

    def _stored_slab(self, place: int | jax.Array) -> jax.Array:
        return self.expert * self.problem.slabs + self._slab(place)

    def _streams(self) -> Any:
        tiles, refs, geometry = self.tiles, self.refs, self.geometry
        words, groups = geometry.words(tiles.step), self.problem.groups_copied(tiles.step)
        group_size = geometry.group_size or geometry.padded_columns

        def first_group(step: jax.Array) -> jax.Array:
            if tiles.step >= group_size:
                return step * (tiles.step // group_size)
            return lax.div(step, group_size // tiles.step)

        def of_slab(index: int) -> list[Stream]:
            slabs = [self._stored_slab(worker * tiles.slabs + index) for worker in range(tiles.workers)]

            def per_group(ref: Ref) -> Stream:
                return Stream(lambda step: [ref.at[at, pl.ds(first_group(step) * SLAB, groups * SLAB)] for at in slabs])

            codes = Stream(lambda step: [refs.codes.at[at, pl.ds(step * words, words)] for at in slabs])
            streamed = [] if geometry.scales_sums else [ref for ref in (refs.scale, refs.zero) if ref is not None]
            return [codes, *map(per_group, streamed)]

        x = Stream(
            lambda step: [refs.x.at[self.batch, self.tokens, pl.ds(step * tiles.step, tiles.step)]],
            swizzled(CHUNK, refs.x.dtype),
        )
        return [of_slab(index) for index in range(tiles.slabs)], x

    def _sums(self, loop: Loop) -> list[jax.Array]:
        """This block's share of the finished outputs, as float32 `[64, tokens]` for each of the worker's slabs."""
        refs, operand, kind = self.refs, self.problem.operand, self.geometry.format.kind
        # These loads come first, to arrive while the pipeline runs.
        places = [self.worker * self.tiles.slabs + index for index in range(self.tiles.slabs)]
        scales = [load(refs.scale.at[self._stored_slab(at)], PER_ROW) for at in places if self.geometry.scales_sums]
        biases = [
            load(refs.bias.at[pl.ds(self._slab(at) * SLAB, SLAB)], PER_ROW) for at in places if refs.bias is not None
        ]

        def with_table(is_whole: bool) -> list[jax.Array]:
            return self._multiply(loop, dequantize.Table(refs.table, operand, is_whole=is_whole))

        if operand.itemsize == 1:
            sums = self._multiply(loop, None)
        elif kind != "table":
            reader = dequantize.Integers if kind == "int" else dequantize.Floats
            sums = self._multiply(loop, reader(self.geometry, operand))
        elif self.tiles.tokens > 128:
            # With this many tokens the lookup hides behind the tensor cores.
            sums = with_table(False)
        else:
            sums = lax.cond(refs.table[tables.IS_WHOLE] != 0, lambda: with_table(True), lambda: with_table(False))

        def finish(index: int, total: jax.Array) -> jax.Array:
            total = total.astype(jnp.float32) * (1 / dequantize.weight_unit(operand))
            if scales:
                total *= broadcast(scales[index].astype(jnp.float32), 0, total)
            if refs.x_scale is not None:
                total *= broadcast(load(refs.x_scale.at[self.tokens], PER_COLUMN), 1, total)
            if biases:
                total += broadcast(jnp.where(self.split == 0, biases[index].astype(jnp.float32), 0.0), 0, total)
            return total

        return [finish(index, total) for index, total in enumerate(sums)]

    def _multiply(self, loop: Loop, reader: Reader | None) -> list[jax.Array]:
        """Runs over K. With no `reader`, tensor cores multiply the codes as they are."""
        tiles, turns, operand = self.tiles, self.refs.turns, self.problem.operand

        def zeros() -> list[jax.Array]:
            return [zero_sums(tiles.tokens, jnp.int32 if operand == jnp.int8 else jnp.float32)] * tiles.slabs

        def left(buffers: list[Ref]) -> jax.Array:
            slab = Slab(*buffers)
            if reader is None:
                return dequantize.raw_bytes(self.target, self.geometry, slab, operand)
            return dequantize.dequantize(self.target, self.geometry, reader, slab, operand)

        def pass_turn() -> None:
            if turns is not None:
                plgpu.barrier_arrive(turns.at[1 - self.worker])

        def step(_: jax.Array, buffers: Any, sums: list[jax.Array]) -> list[jax.Array]:
            by_slab, x = buffers
            lefts = [left(slab) for slab in by_slab]
            # Two workers take turns on the tensor cores, so that one unpacks while the other multiplies.
            if turns is not None:
                lefts = lax.optimization_barrier(lefts)
                plgpu.barrier_wait(turns.at[self.worker])
            start = zeros() if self.problem.promotes else sums
            result = multiply_add(self.target, start, lefts, x.transpose((1, 0)), pass_turn)
            return jax.tree.map(jnp.add, sums, result) if self.problem.promotes else result

        pl.when(self.worker == 1)(pass_turn)
        sums = loop(step, zeros())
        if tiles.overlapped:
            # Any sooner, the next product's blocks would crowd onto the cores that finish first.
            self.target.release_next()
        if turns is not None:
            pl.when(self.worker == 0)(lambda: plgpu.barrier_wait(turns.at[0]))
        return sums

    def _store(self, sums: list[jax.Array]) -> None:
        refs, first = self.refs, self.worker * self.tiles.slabs
        share = self.split if self.tiles.shares > 1 else 0
        for index, total in enumerate(sums):
            transposed = plgpu.layout_cast(total.astype(refs.out.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
            refs.staging.at[first + index].transpose((1, 0))[...] = transposed
        if self.target.has_tma:
            plgpu.commit_smem()

        def write(index: int) -> None:
            outputs = pl.ds(self._slab(first + index) * SLAB, SLAB)
            staged, out = refs.staging.at[first + index], refs.out.at[share, self.batch, self.tokens, outputs]
            if self.target.has_tma:
                plgpu.copy_smem_to_gmem(staged, out)
            else:
                out[...] = load(staged, _ROWS)

        for index in range(len(sums)):
            pl.when(self.first_slab + first + index < self.problem.slabs)(functools.partial(write, index))
        if self.target.has_tma:
            plgpu.wait_smem_to_gmem(0)
