"""Rows of a packed table.

A row lies along one lane. Each grid step fetches the 128 lanes around one row and moves that row to a lane of its own
in scratch memory. When a tile of rows has been collected, it is dequantized and transposed in one go.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jquant_kernels.backend import Declined, Kernel
from jquant_kernels.qarray import QArray
from jquant_kernels.tpu.chip import LANES, SUBLANES, Chip, arithmetic_dtype, even_block, result_type
from jquant_kernels.tpu.layout import Geometry
from jquant_kernels.tpu.matmul import for_this_block
from jquant_kernels.tpu.products import SPAN
from jquant_kernels.tpu.unpacking import Block, Leaves, Ref, TableGather, spans, take, weight_specs, widen

# The result dominates VMEM: two buffers of 128 float32 rows take 4 MiB, which every chip has.
_BLOCKS_K = (4096, 2048)


def lookup_kernels(table: QArray, count: int, dtype: jnp.dtype, chip: Chip) -> list[Kernel]:
    if 4 * count > chip.info.smem_capacity_bytes // 2:
        raise Declined(f"{count} ids do not fit in scalar memory")
    geometry, tile = Geometry.of(table), even_block(count, LANES, 2 * SUBLANES)
    return [
        Kernel(
            f"lookup/m{tile}k{block_k}", functools.partial(_lookup, dtype=dtype, tile=tile, block_k=block_k, chip=chip)
        )
        for block_k in dict.fromkeys(even_block(geometry.inputs, size, geometry.block_unit) for size in _BLOCKS_K)
    ]


def _lookup(table: QArray, ids: jax.Array, *, dtype: jnp.dtype, tile: int, block_k: int, chip: Chip) -> jax.Array:
    geometry, count = Geometry.of(table), len(ids)

    def row_at(m: jax.Array, lane: jax.Array, ids: Ref) -> jax.Array:
        return ids[jnp.minimum(m * tile + lane, count - 1)]

    def table_index(m: jax.Array, k: jax.Array, lane: jax.Array, ids: Ref) -> tuple[Any, ...]:
        return k, lax.div(row_at(m, lane, ids), jnp.int32(LANES))

    def kernel(ids: Ref, fetched: Leaves, out: Ref, collected: Leaves) -> None:
        m, k, lane = (pl.program_id(axis) for axis in range(3))
        source = row_at(m, lane, ids) & (LANES - 1)
        _collect(fetched.codes[...], source, collected.codes, lane)
        _collect(widen(fetched.scale[...]), source, collected.scale, lane)
        if fetched.zero is not None:
            _collect(widen(fetched.zero[...]), source, collected.zero, lane)

        def write(inputs: int) -> None:
            gather: TableGather | None = None if fetched.table is None else "lanes"
            block = Block.load(collected._replace(table=fetched.table), geometry, inputs, gather)
            for span in spans(inputs, SPAN):
                out[:, span] = block.weights(span).T[:tile].astype(out.dtype)

        pl.when(lane == tile - 1)(lambda: for_this_block(k, geometry.inputs, block_k, write))

    words = pltpu.VMEM((geometry.word_rows(block_k), LANES), jnp.int32)
    scale = pltpu.VMEM((geometry.scale_rows(block_k), LANES), jnp.float32)
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(pl.cdiv(count, tile), pl.cdiv(geometry.inputs, block_k), tile),
        in_specs=[weight_specs(table, block_k, LANES, table_index)],
        out_specs=pl.BlockSpec((tile, block_k), lambda m, k, *_: (m, k)),
        scratch_shapes=[Leaves(words, scale, None if table.zero is None else scale, None)],
    )
    call = pl.pallas_call(
        kernel,
        result_type((count, geometry.inputs), arithmetic_dtype(dtype), (table, ids)),
        grid_spec=grid,
        name="jquant_lookup",
        **chip.call_options("parallel", "parallel", "arbitrary"),
    )
    return call(ids, Leaves.of(table))[:, : table.shape[1]].astype(dtype)


def _collect(block: jax.Array, source: jax.Array, collected: Ref, lane: jax.Array) -> None:
    """Copies lane `source` of `block` to `lane` and every later lane, so the first step leaves nothing unset."""
    rows = len(block)
    # Gathers work on whole registers.
    block = jnp.broadcast_to(block, (max(rows, SUBLANES), LANES))
    column = take(block, lax.broadcast(source, block.shape), 1)[:rows]
    collected[...] = lax.select(lax.broadcasted_iota(jnp.int32, column.shape, 1) >= lane, column, collected[...])
