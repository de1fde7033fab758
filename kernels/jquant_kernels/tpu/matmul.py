"""The matmul kernel, for one matrix or for a stack of experts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jquant_kernels.bits import pad_to_multiple
from jquant_kernels.qarray import QArray
from jquant_kernels.tpu.chip import FIRST, LANES, Chip, result_type
from jquant_kernels.tpu.layout import STRIP, Geometry
from jquant_kernels.tpu.plans import Plan
from jquant_kernels.tpu.products import PRODUCTS
from jquant_kernels.tpu.unpacking import Block, Leaves, Ref, TableGather, weight_specs, with_gather


def matmul(
    x: jax.Array,
    weight: QArray,
    x_scale: jax.Array | None,
    bias: jax.Array | None,
    *,
    dtype: jnp.dtype,
    plan: Plan,
    chip: Chip,
) -> jax.Array:
    return _launch(None, x, weight, x_scale, bias, plan, chip).astype(dtype)


def tiled_matmul(x: jax.Array, weight: QArray, experts: jax.Array, *, plan: Plan, chip: Chip) -> jax.Array:
    return _launch(experts, x, weight, None, None, plan, chip).astype(x.dtype)


def for_this_block(step: jax.Array, inputs: int, block_k: int, body: Callable[[int], None]) -> None:
    """Calls `body` with the number of inputs in block `step`. A short last block gets code of its own."""
    whole, rest = divmod(inputs, block_k)
    if rest:
        pl.when(step < whole)(lambda: body(block_k))
        pl.when(step == whole)(lambda: body(rest))
    else:
        body(block_k)


def _launch(
    experts: jax.Array | None,
    x: jax.Array,
    weight: QArray,
    x_scale: jax.Array | None,
    bias: jax.Array | None,
    plan: Plan,
    chip: Chip,
) -> jax.Array:
    geometry = Geometry.of(weight)
    row_blocks = pl.cdiv(len(x), plan.block_m) if experts is None else len(x)

    def row_spec(width: int, column: Callable[[Any, Any], Any]) -> pl.BlockSpec:
        if experts is None:
            return pl.BlockSpec((plan.block_m, width), lambda n, m, k, _: (m, column(n, k)))
        return pl.BlockSpec((None, plan.block_m, width), lambda n, m, k, _: (m, FIRST, column(n, k)))

    def weight_index(n: jax.Array, m: jax.Array, k: jax.Array, experts: Ref) -> tuple[jax.Array, ...]:
        if experts is None:
            return k, n
        # Unused tiles all name one block, which the pipeline fetches once.
        return jnp.maximum(experts[m], 0), jnp.where(experts[m] < 0, FIRST, k), n

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(pl.cdiv(geometry.outputs, plan.block_n), row_blocks, pl.cdiv(geometry.inputs, plan.block_k)),
        in_specs=[
            row_spec(plan.block_k, lambda n, k: k),
            weight_specs(weight, plan.block_k, plan.block_n, weight_index),
            None if x_scale is None else row_spec(1, lambda n, k: FIRST),
            None if bias is None else pl.BlockSpec((1, plan.block_n), lambda n, *_: (FIRST, n)),
        ],
        out_specs=row_spec(plan.block_n, lambda n, k: n),
        scratch_shapes=[pltpu.VMEM((plan.block_m, plan.block_n), jnp.float32)],
    )
    call = pl.pallas_call(
        functools.partial(_kernel, geometry=geometry, plan=plan),
        result_type((*x.shape[:-1], geometry.outputs), plan.result, (experts, x, weight, x_scale, bias)),
        grid_spec=grid,
        name=f"jquant_matmul_{plan.variant}",
        **chip.call_options("parallel", "parallel", "arbitrary"),
    )
    if bias is not None:
        bias = pad_to_multiple(jnp.asarray(bias, jnp.float32), LANES)[None]
    x = pad_to_multiple(x.astype(plan.left), STRIP)
    return call(experts, x, Leaves.of(weight), x_scale, bias)[..., : weight.shape[-2]]


def _kernel(
    experts: Ref,
    x: Ref,
    weight: Leaves,
    x_scale: Ref,
    bias: Ref,
    out: Ref,
    sums: Ref,
    *,
    geometry: Geometry,
    plan: Plan,
) -> None:
    step = pl.program_id(2)

    @pl.when(step == 0)
    def clear() -> None:
        sums[...] = jnp.zeros(sums.shape, jnp.float32)

    def add(inputs: int, gather: TableGather | None) -> None:
        block = Block.load(weight, geometry, inputs, gather)
        sums[...] += PRODUCTS[plan.variant](x, inputs, block, plan.right)

    def add_block(inputs: int) -> None:
        with_gather(weight.table, plan.gather, functools.partial(add, inputs))

    is_used = True if experts is None else experts[pl.program_id(1)] >= 0
    pl.when(is_used)(lambda: for_this_block(step, geometry.inputs, plan.block_k, add_block))

    @pl.when(step == pl.num_programs(2) - 1)
    def finish() -> None:
        result = sums[...] if x_scale is None else sums[...] * x_scale[...]
        out[...] = (result if bias is None else result + bias[...]).astype(out.dtype)
