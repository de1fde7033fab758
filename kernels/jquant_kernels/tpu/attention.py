"""Decode attention: a running softmax over only those blocks of the cache that the queries can see."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jquant_kernels.backend import Declined, Kernel
from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.tpu.chip import (
    FIRST,
    LANES,
    SUBLANES,
    Chip,
    arithmetic_dtype,
    dot,
    even_block,
    result_type,
    vmem_bytes,
)
from jquant_kernels.tpu.unpacking import Ref

_MOST_QUERIES = 8
# The kernel is unrolled over the heads of a block.
_MOST_HEADS = 8
# A block is read whole, so longer ones would waste more of the last than they save in grid steps.
_LONGEST_BLOCK = 512
_FLOOR = np.float32(-1e30)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tiles:
    heads: int
    slots: int


class _Extents(NamedTuple):
    """For each sequence: its end, and the first and last block that its queries see."""

    end: Any
    first: Any
    last: Any


class _Softmax(NamedTuple):
    """For each head and query: the largest score so far, the sum of the weights, and the weighted values."""

    peak: Ref
    total: Ref
    mixed: Ref


def attention_kernels(queries: jax.Array, cache: KeyValues, options: AttentionOptions, chip: Chip) -> list[Kernel]:
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    if queries.shape[1] > _MOST_QUERIES:
        raise Declined(f"more than {_MOST_QUERIES} queries are a prefill, which XLA serves")
    if capacity < SUBLANES:
        raise Declined(f"a cache of {capacity} slots is too short for the matrix unit")
    for buffer in (cache.keys, cache.values):
        if buffer.dtype not in (jnp.bfloat16, jnp.float32, jnp.int8):
            raise Declined(f"the TPU kernel reads a bfloat16, float32 or int8 cache, not {buffer.dtype}")
    most = min(_MOST_HEADS, max(1, batch * kv_heads // chip.info.num_cores))
    heads = max(count for count in range(1, most + 1) if kv_heads % count == 0)
    itemsize, rows = cache.keys.dtype.itemsize, queries.shape[1] * queries.shape[2] // kv_heads
    slots = min(_LONGEST_BLOCK, chip.step_bytes // (2 * heads * max(head_dim, LANES) * itemsize))

    def fits(block: int) -> bool:
        # Two buffers and a float32 copy of keys and of values; queries, results and scores as float32.
        cached = 2 * (2 * vmem_bytes(block, head_dim, itemsize) + vmem_bytes(block, head_dim, 4))
        own = 8 * vmem_bytes(rows, head_dim, 4) + 2 * vmem_bytes(rows, block, 4)
        return heads * (cached + own) + 4 * vmem_bytes(kv_heads, block, 4) <= chip.vmem_limit

    blocks = dict.fromkeys(even_block(capacity, size, LANES) for size in (slots, 2 * slots, slots // 2))
    kernels = [
        Kernel(
            f"attention/h{heads}s{block}",
            functools.partial(_attend, options=options, tiles=_Tiles(heads=heads, slots=block), chip=chip),
        )
        for block in filter(fits, blocks)
    ]
    if not kernels:
        raise Declined(f"heads of {head_dim} features do not fit in VMEM")
    return kernels


def _attend(
    queries: jax.Array,
    cache: KeyValues,
    ends: jax.Array,
    bias: None,
    *,
    options: AttentionOptions,
    tiles: _Tiles,
    chip: Chip,
) -> jax.Array:
    batch, kv_heads, capacity, head_dim = cache.keys.shape
    count, group = queries.shape[1], queries.shape[2] // kv_heads
    # The queries that share a key head are the rows of one product.
    grouped = queries.reshape(batch, count, kv_heads, group, head_dim).swapaxes(1, 2)
    grouped = pad_to_multiple(lax.collapse(grouped, 2, 4), SUBLANES, axis=2).astype(arithmetic_dtype(queries.dtype))
    rows = grouped.shape[2]

    last = (jnp.clip(ends, 1, capacity) - 1) // tiles.slots
    oldest = jnp.zeros_like(ends) if options.window is None else ends - count - options.window + 1
    first = jnp.clip(oldest // tiles.slots, 0, last)

    def block_at(b: jax.Array, step: jax.Array, extents: _Extents) -> jax.Array:
        # A sequence that is done keeps naming its last block, which is not fetched again.
        return jnp.minimum(extents.first[b] + step, extents.last[b])

    query_spec = pl.BlockSpec((None, tiles.heads, rows, head_dim), lambda b, h, *_: (b, h, FIRST, FIRST))
    cache_spec = pl.BlockSpec(
        (None, tiles.heads, tiles.slots, head_dim), lambda b, h, *at: (b, h, block_at(b, *at), FIRST)
    )
    scale_spec = pl.BlockSpec((None, kv_heads, tiles.slots), lambda b, h, *at: (b, FIRST, block_at(b, *at)))
    statistic = pltpu.VMEM((tiles.heads, rows, 1), jnp.float32)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(batch, kv_heads // tiles.heads, (last - first).max() + 1),
        in_specs=[query_spec, jax.tree.map(lambda leaf: cache_spec if leaf.ndim == 4 else scale_spec, cache)],
        out_specs=query_spec,
        scratch_shapes=[_Softmax(statistic, statistic, pltpu.VMEM((tiles.heads, rows, head_dim), jnp.float32))],
    )
    mixed = pl.pallas_call(
        functools.partial(_kernel, options=options, count=count, group=group, capacity=capacity),
        result_type(grouped.shape, grouped.dtype, (queries, cache, ends)),
        grid_spec=grid,
        name="jquant_attention",
        **chip.call_options("parallel", "parallel", "arbitrary"),
    )(_Extents(ends, first, last), grouped, cache)
    mixed = mixed[:, :, : count * group].reshape(batch, kv_heads, count, group, head_dim)
    return mixed.swapaxes(1, 2).reshape(queries.shape).astype(queries.dtype)


def _kernel(
    extents: _Extents,
    queries: Ref,
    cache: KeyValues,
    out: Ref,
    softmax: _Softmax,
    *,
    options: AttentionOptions,
    count: int,
    group: int,
    capacity: int,
) -> None:
    b, head_block, step = (pl.program_id(axis) for axis in range(3))
    (heads, rows, head_dim), slots = queries.shape, cache.keys.shape[1]
    end, block = extents.end[b], extents.first[b] + step

    @pl.when(step == 0)
    def clear() -> None:
        for ref, value in zip(softmax, (float(_FLOOR), 0.0, 0.0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def scaled(array: jax.Array, scale: Ref, head: int) -> jax.Array:
        if scale is None:
            return array
        is_head = lax.broadcasted_iota(jnp.int32, scale.shape, 0) == head_block * heads + head
        return array * _masked(is_head, scale[...]).sum(0, keepdims=True)

    @pl.when(block <= extents.last[b])
    def add() -> None:
        row, slot = (lax.broadcasted_iota(jnp.int32, (rows, slots), axis) for axis in range(2))
        slot += block * slots
        behind = end - count + sum((row >= later * group).astype(jnp.int32) for later in range(1, count)) - slot
        seen = slot < jnp.minimum(end, capacity)
        if options.causal:
            seen &= behind >= 0
        if options.window is not None:
            seen &= behind < options.window

        for head in range(heads):
            scores = dot(queries[head], cache.keys[head].astype(queries.dtype), right_axis=1)
            scores = scaled(scores, cache.key_scale, head) * options.scale
            if options.soft_cap is not None:
                scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
            scores = jnp.where(seen, scores, _FLOOR)
            before = softmax.peak[head]
            peak = jnp.maximum(before, scores.max(1, keepdims=True))
            weights, kept = _masked(seen, jnp.exp(scores - peak)), jnp.exp(before - peak)
            softmax.peak[head] = peak
            softmax.total[head] = kept * softmax.total[head] + weights.sum(1, keepdims=True)
            values = cache.values[head]
            if cache.value_scale is not None:
                weights = _masked(seen, scaled(weights, cache.value_scale, head))
            elif capacity % slots:
                # The last block reaches past the buffer, and a weight of 0 would not silence a NaN there.
                exists = lax.broadcasted_iota(jnp.int32, (slots, head_dim), 0) < capacity - block * slots
                values = _masked(exists, values.astype(jnp.float32))
            mixed = dot(weights.astype(queries.dtype), values.astype(queries.dtype))
            softmax.mixed[head] = kept * softmax.mixed[head] + mixed

    @pl.when(step == pl.num_programs(2) - 1)
    def finish() -> None:
        # The total is 0 for a query that sees nothing, and at least 1 for any other.
        out[...] = (softmax.mixed[...] / jnp.maximum(softmax.total[...], 1.0)).astype(out.dtype)


def _masked(mask: jax.Array, array: jax.Array) -> jax.Array:
    return lax.select(mask, array, jnp.zeros_like(array))
