"""Decode attention, over only the slots that the queries can see.

The queries that share a key head are the rows of one tensor-core tile. Blocks share out the visible slots, each keeping
a running softmax, and a second launch merges their results.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.backend import Declined
from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.gpu import rowwise
from jquant_kernels.gpu.dequantize import BYTE_UNIT, widen_bytes
from jquant_kernels.gpu.pipeline import Loop, Stream, stream
from jquant_kernels.gpu.registers import Held, filled
from jquant_kernels.gpu.target import RESERVED_BYTES, Ref, Target, load, plgpu, swizzled, tma_row_multiple
from jquant_kernels.gpu.tensor_cores import PER_COLUMN, PER_ROW, SUMS, as_left, broadcast, multiply_add, zero_sums
from jquant_kernels.keyvalues import AttentionOptions, KeyValues

_AXES = ("head", "split", "part")
_ROWS = 64
_SLOTS = 64
_MOST_SPLITS = 32
_MOST_BLOCKS = 65_535
_LOG2_E = math.log2(math.e)
# Finite, so that a row which has seen nothing yet stays free of NaN.
_MASKED = -1e30
# Eight elements to a thread, and neighbouring threads in different banks.
_OCTETS = plgpu.Layout.TILED(
    plgpu.Tiling(((_SLOTS, 16), (16, 16), (8, 16), (8,))), warp_dims=(-7,), lane_dims=(-5, -2, -3), vector_dim=-1
)
_EIGHT_ROWS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 16), (2, 16), (1,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """`splits` blocks share a key head's slots, and each keeps `stages` runs of 64 slots in flight."""

    splits: int
    stages: int

    def __str__(self) -> str:
        return f"decode-s{_SLOTS}-stages{self.stages}-split{self.splits}"


def candidates(target: Target, queries: jax.Array, cache: KeyValues, options: AttentionOptions) -> list[Tiles]:
    batch, count, heads, head_dim = queries.shape
    kv_heads, stored = cache.keys.shape[1], cache.keys.dtype
    if count > 8 or count * heads // kv_heads > _ROWS:
        raise Declined(f"the GPU kernel is for decoding: up to 8 tokens, and {_ROWS} queries for a key head")
    if batch * kv_heads > _MOST_BLOCKS:
        raise Declined(f"an axis of CUDA's grid holds {_MOST_BLOCKS} key heads")
    if head_dim * stored.itemsize % 32 or head_dim % 16 or head_dim > 256:
        raise Declined(f"head_dim {head_dim} is not a multiple of 16 (32 for int8) up to 256")
    if cache.capacity % 8 or cache.capacity < _SLOTS:
        raise Declined(f"a capacity of {cache.capacity} is not a multiple of 8 from {_SLOTS} on")
    if stored not in (jnp.bfloat16, jnp.float16, jnp.int8) or cache.values.dtype != stored:
        raise Declined(f"the GPU kernel reads a bfloat16, float16 or int8 cache, not {stored}")
    tile = _SLOTS * head_dim
    fixed, stage = 2 * tile * (1 if stored == queries.dtype else 2) + RESERVED_BYTES, 2 * tile * stored.itemsize
    most_stages = (target.chip.shared_bytes - fixed) // stage
    if most_stages < 1:
        raise Declined(f"head_dim {head_dim} does not fit this GPU's shared memory")
    steps = pl.cdiv(min(cache.capacity, (options.window or cache.capacity) + _SLOTS), _SLOTS)
    steps = min(steps, _MOST_SPLITS)
    resident = min(max(1, target.chip.shared_bytes // (fixed + 2 * stage)), 2 if head_dim > 64 else 4)
    splits = min(max(1, resident * target.chip.cores // (batch * kv_heads)), steps)
    guesses = [(splits, 2), (splits, 3), (2 * splits, 2), (splits // 2, 2), (splits // 2, 4), (splits // 4, 4)]
    found = (Tiles(splits=min(max(1, splits), steps), stages=min(stages, most_stages)) for splits, stages in guesses)
    return list(dict.fromkeys(found))


def attention(
    target: Target, tiles: Tiles, options: AttentionOptions, queries: jax.Array, cache: KeyValues, ends: jax.Array
) -> jax.Array:
    batch, count, heads, head_dim = queries.shape
    kv_heads, dtype = cache.keys.shape[1], queries.dtype
    group = heads // kv_heads
    rows = count * group
    # A pad would be a kernel of XLA's in the chain.
    copies_queries = target.is_chained
    kept_rows = pl.cdiv(rows, 8) * 8
    # With `mma`, the sums of the widest heads leave no registers for widening, so two blocks take half the values each.
    parts = 2 if head_dim == 256 and cache.keys.dtype != dtype and not target.has_wgmma else 1
    width = head_dim // parts
    grouped = queries.reshape(batch, count, kv_heads, group, head_dim).swapaxes(1, 2)
    grouped = pad_to_multiple(
        grouped.reshape(batch * kv_heads, rows, head_dim), tma_row_multiple(rows) if copies_queries else _ROWS, axis=1
    )
    buffers = [lax.collapse(leaf, 0, 2) for leaf in jax.tree.leaves(cache)]

    def body(
        queries_ref: Ref, ends_ref: Ref, *refs: Ref, shared_queries: Ref, widened: Ref = None, arrived: Ref = None
    ) -> None:
        *cache_refs, mixed_ref, statistics_ref = refs
        head, split, part = map(lax.axis_index, _AXES)
        target.await_previous()
        target.release_next()
        if copies_queries:
            # Pallas lets a window overhang only if its start is computed.
            window = queries_ref.at[head, pl.ds(0 * split, _ROWS)]
            plgpu.copy_gmem_to_smem(window, shared_queries, arrived, oob_mode=plgpu.OOBFillMode.ZEROS)
        end = ends_ref[lax.div(head, kv_heads)]
        keys, values, *scales = (ref.at[head] for ref in cache_refs)
        first_step, end_step = _steps(end, count, cache.capacity, options, split, tiles.splits)

        def slots(step: jax.Array) -> Any:
            # The last run moves back to end with the cache.
            return pl.ds(jnp.minimum(step * _SLOTS, cache.capacity - _SLOTS), _SLOTS)

        def slot_scales(which: int, step: jax.Array) -> jax.Array | None:
            return load(scales[which].at[slots(step)], PER_COLUMN) if scales else None

        def readable(buffer: Ref) -> Ref:
            return buffer if widened is None else _widen(target, buffer, widened)

        def attend(step: jax.Array, buffers: list[Ref], state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            peak, total, mixed = state
            key_scale = slot_scales(0, step)
            keys = readable(buffers[0]).transpose((1, 0))
            [scores] = multiply_add(target, [zero_sums(_SLOTS)], [shared_queries], keys)
            if key_scale is not None:
                scores *= broadcast(key_scale * (1 / BYTE_UNIT), 1, scores)
            value_scale = slot_scales(1, step)
            slot = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=SUMS) + slots(step).start
            seen = (slot >= step * _SLOTS) & _visible(slot, end, count, group, options)
            scores = jnp.where(seen, _exponents(scores, options), _MASKED)
            new_peak = jnp.maximum(peak, scores.max(1))
            decay, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - broadcast(new_peak, 0, scores))
            total = total * decay + weights.sum(1)
            if value_scale is not None:
                weights *= broadcast(value_scale * (1 / BYTE_UNIT), 1, weights)
            mixed *= broadcast(decay, 0, mixed)
            [mixed] = multiply_add(target, [mixed], [as_left(target, weights.astype(dtype))], readable(buffers[1]))
            return new_peak, total, mixed

        def work(loop: Loop) -> tuple[jax.Array, ...]:
            if copies_queries:
                plgpu.barrier_wait(arrived)
            else:
                shared_queries[...] = load(queries_ref.at[head], _OCTETS)
                if target.has_tma:
                    plgpu.commit_smem()
            peak, total = (filled((_ROWS,), value, jnp.float32, PER_ROW) for value in (_MASKED, 0))
            return loop(attend, (peak, total, zero_sums(width)))

        streams = [
            Stream(lambda step: [keys.at[slots(step), :]], swizzled(head_dim, keys.dtype)),
            Stream(lambda step: [values.at[slots(step), pl.ds(part * width, width)]], swizzled(width, values.dtype)),
        ]
        peak, total, mixed = stream(target, streams, first_step, end_step, work, stages=tiles.stages)
        statistics_ref[0, head, split, part] = peak
        statistics_ref[1, head, split, part] = total

        def store_kept_rows(staging: Ref) -> None:
            staging[...] = mixed
            mixed_ref[head, split, part] = load(staging.at[:kept_rows], _EIGHT_ROWS)

        pl.run_scoped(store_kept_rows, plgpu.SMEM(mixed.shape, jnp.float32, transforms=swizzled(width, jnp.float32)))

    grid = (batch * kv_heads, tiles.splits, parts)
    shared = plgpu.SMEM((_ROWS, head_dim), dtype, transforms=swizzled(head_dim, dtype))
    scratch = {"shared_queries": shared} | ({} if cache.keys.dtype == dtype else {"widened": shared})
    mixed, statistics = target.launch(
        body,
        "jquant_attention",
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((*grid, kept_rows, width), (2, *grid, _ROWS))],
        scratch_types=scratch | ({"arrived": plgpu.Barrier()} if copies_queries else {}),
        grid=grid,
        grid_names=_AXES,
    )(grouped, ends, *buffers)
    if rowwise.suits(target, batch * count):
        result = jax.ShapeDtypeStruct((batch * kv_heads, parts, rows, width), dtype)
        merged = rowwise.launch(target, "jquant_merge", _merge_row, result.shape[:3], result, statistics, mixed)
    else:
        merged = _merge(*(jnp.unstack(each[..., :rows, :], axis=1) for each in (*statistics[..., None], mixed)))
    merged = merged.reshape(batch, kv_heads, parts, count, group, width).transpose(0, 3, 1, 4, 2, 5)
    return merged.reshape(queries.shape).astype(dtype)


def _merge(peaks: Sequence[jax.Array], totals: Sequence[jax.Array], mixed: Sequence[jax.Array]) -> jax.Array:
    """Joins the running softmaxes of the splits."""
    peak = functools.reduce(jnp.maximum, peaks)
    shares = [jnp.exp2(each - peak) for each in peaks]
    total, result = (functools.reduce(jnp.add, map(jnp.multiply, shares, each)) for each in (totals, mixed))
    # The peak itself adds 1 to the total, which is 0 only for an empty cache.
    return result / jnp.maximum(total, 1)


def _merge_row(place: rowwise.Place, statistics: Ref, mixed: Ref, out: Ref) -> None:
    indices = [(place[0], split, *place[1:]) for split in range(mixed.shape[1])]
    peaks, totals = ([statistics[which, *index] for index in indices] for which in (0, 1))
    rowwise.write(out.at[*place], _merge(peaks, totals, [rowwise.read(mixed.at[index]) for index in indices]))


def _steps(
    end: jax.Array, count: int, capacity: int, options: AttentionOptions, split: jax.Array, splits: int
) -> tuple[jax.Array, jax.Array]:
    """This block's share of the runs of slots that any query sees."""
    last = lax.div(jnp.clip(end, 0, capacity) + _SLOTS - 1, _SLOTS)
    first = jnp.int32(0)
    if options.window is not None:
        first = jnp.clip(lax.div(end - count - options.window + 1, _SLOTS), 0, last)
    return first + lax.div((last - first) * split, splits), first + lax.div((last - first) * (split + 1), splits)


def _visible(slot: jax.Array, end: jax.Array, count: int, group: int, options: AttentionOptions) -> jax.Array:
    query_slot = end - count
    if count > 1:
        query_slot += lax.div(plgpu.broadcasted_iota(jnp.int32, slot.shape, 0, layout=SUMS), group)
    seen = slot <= (query_slot if options.causal else end - 1)
    return seen if options.window is None else seen & (slot > query_slot - options.window)


def _exponents(products: jax.Array, options: AttentionOptions) -> jax.Array:
    """The scores, as powers of two."""
    if options.soft_cap is None:
        return products * (options.scale * _LOG2_E)
    # The hardware's own tanh is good to 11 bits, which a cap of 50 would magnify.
    inverse_root = lax.rsqrt(jnp.exp2(products * (2 * _LOG2_E * options.scale / options.soft_cap)) + 1)
    return (1 - 2 * inverse_root * inverse_root) * (options.soft_cap * _LOG2_E)


def _widen(target: Target, buffer: Ref, widened: Ref) -> Ref:
    """Copies keys or values into the dtype of the queries, since tensor cores read them from shared memory."""
    # Half of a wide head at a time, or the registers would spill.
    width = 128 if buffer.shape[1] == 256 else buffer.shape[1]
    for start in range(0, buffer.shape[1], width):
        elements = load(buffer.at[:, start : start + width], _OCTETS)
        if elements.dtype == jnp.int8:
            elements = widen_bytes(target, Held(elements, _OCTETS), widened.dtype)
        else:
            elements = elements.astype(jnp.float32).astype(widened.dtype)
        widened[:, start : start + width] = elements
    if target.has_tma:
        plgpu.commit_smem()
    return widened.at[:, : buffer.shape[1]]
