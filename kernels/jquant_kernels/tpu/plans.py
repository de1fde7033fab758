"""Chooses a matmul's variant and tiles from its shapes and the chip."""

import dataclasses

import jax
import jax.numpy as jnp

from jquant_kernels.backend import Declined
from jquant_kernels.qarray import QArray
from jquant_kernels.tpu.chip import LANES, SUBLANES, Chip, arithmetic_dtype, even_block, vmem_bytes
from jquant_kernels.tpu.layout import STRIP, Geometry
from jquant_kernels.tpu.products import Variant
from jquant_kernels.tpu.unpacking import TableGather, table_gathers

# Up to here the weights' bytes set the pace, and beyond it the matrix unit does.
_DECODE_ROWS = 64
# Kernels are unrolled over a block, so these bound the size of their code.
_DECODE_BLOCK_K, _PREFILL_BLOCK_K, _LARGEST_BLOCK_N = 4096, 1024, 2048
# Enough rows that unpacking a block takes less time than multiplying by it.
_PREFILL_BLOCK_M = 512
_ROW_UNIT = 4 * SUBLANES
_BFLOAT16 = jnp.dtype(jnp.bfloat16)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """One matmul kernel.

    Attributes:
        left: the dtype in which activations enter the matrix unit; `right` is that of the weights.
        result: what the kernel writes.
    """

    variant: Variant
    gather: TableGather | None
    left: jnp.dtype
    right: jnp.dtype
    result: jnp.dtype
    block_m: int
    block_n: int
    block_k: int

    @property
    def name(self) -> str:
        variant = f"{self.variant}+{self.gather}" if self.gather else self.variant
        return f"{variant}/{self.left}*{self.right}/m{self.block_m}n{self.block_n}k{self.block_k}"


def matmul_plans(x: jax.Array, weight: QArray, dtype: jnp.dtype, chip: Chip) -> list[Plan]:
    """The best guess, then plans that each differ from it in one choice. A tile of `x` `[tiles, R, K]` is never cut."""
    geometry, rows, result = Geometry.of(weight), x.shape[-2], arithmetic_dtype(dtype)
    is_decode, is_native = rows <= _DECODE_ROWS, _is_native(x.dtype, geometry, chip)
    gathers: list[TableGather | None] = [None] if weight.table is None else [*table_gathers(chip)]
    variants = _variants(rows, geometry, dtype, has_narrow_product=is_native and x.dtype.itemsize == 1)

    def plan(variant: Variant, gather: TableGather | None, height: float = 1, width: float = 1) -> Plan | None:
        if variant == "weights":
            left = right = result
        elif is_native and (variant == "sums" or x.dtype == _BFLOAT16):
            left, right = x.dtype, jnp.dtype(geometry.code_dtype)
        else:
            left, right = result if x.dtype == jnp.float16 else _BFLOAT16, _BFLOAT16
        block_m = rows if x.ndim == 3 else even_block(rows, int(height * _PREFILL_BLOCK_M), _ROW_UNIT)
        block_k = even_block(geometry.inputs, _DECODE_BLOCK_K if is_decode else _PREFILL_BLOCK_K, geometry.block_unit)
        side = chip.info.mxu_column_size
        columns = chip.step_bytes // (4 * geometry.word_rows(block_k)) if is_decode else 4 * side
        # Each core needs a second block to fetch while it works on its first.
        columns = min(max(columns, 2 * side), _LARGEST_BLOCK_N, geometry.outputs // (2 * chip.info.num_cores))
        wanted = Plan(
            variant=variant,
            gather=gather,
            left=left,
            right=right,
            result=result,
            block_m=block_m,
            block_n=even_block(geometry.outputs, int(width * columns), side),
            block_k=block_k,
        )
        return _fitted(wanted, weight, chip)

    variant, gather = variants[0], gathers[0]
    plans = [
        plan(variant, gather),
        *(plan(variant, other) for other in gathers[1:]),
        *(plan(other, gather) for other in variants[1:]),
        *(plan(variant, gather, width=width) for width in (2, 0.5)),
        *(plan(variant, gather, height=height) for height in (2, 0.5)),
    ]
    if not any(plans):
        raise Declined(f"tiles of {rows} rows do not fit in VMEM")
    return list(dict.fromkeys(filter(None, plans)))


def _is_native(activations: jnp.dtype, geometry: Geometry, chip: Chip) -> bool:
    """Whether the matrix unit takes these activations and codes as they are."""
    codes = geometry.code_dtype
    if codes is None or activations == jnp.float32 or (codes == jnp.int8) != (activations == jnp.int8):
        return False
    return chip.info.is_matmul_supported(activations, codes)


def _variants(rows: int, geometry: Geometry, dtype: jnp.dtype, *, has_narrow_product: bool) -> list[Variant]:
    has_long_runs = geometry.run in (None, STRIP)
    if has_narrow_product and has_long_runs:
        return ["sums", "weights"]
    # Scaling the sums costs about 5 of their 24 bits, and rounds a table's entries to bfloat16.
    if dtype != _BFLOAT16 and (dtype != jnp.float16 or geometry.format.kind == "table"):
        return ["weights"]
    if geometry.run is None:
        return ["sums", "weights"]
    if has_long_runs:
        if rows <= SUBLANES:
            return ["spread", "sums"] if rows <= 2 else ["sums", "spread"]
        return ["sums", "weights"] if rows <= _DECODE_ROWS else ["weights", "sums"]
    if rows <= 2 * SUBLANES:
        return ["spread", "weights"] if rows <= SUBLANES else ["weights", "spread"]
    return ["weights"]


def _fitted(plan: Plan, weight: QArray, chip: Chip) -> Plan | None:
    """`plan`, with its blocks halved until they fit."""
    geometry = Geometry.of(weight)
    while _vmem_need(plan, weight) > chip.vmem_limit:
        block_m = plan.block_m if weight.ndim == 3 else even_block(plan.block_m, plan.block_m // 2, _ROW_UNIT)
        block_n = even_block(plan.block_n, plan.block_n // 2, LANES)
        block_k = even_block(plan.block_k, plan.block_k // 2, geometry.block_unit)
        if block_k < plan.block_k:
            plan = dataclasses.replace(plan, block_k=block_k)
        elif block_n < plan.block_n and (plan.block_n > plan.block_m or block_m == plan.block_m):
            plan = dataclasses.replace(plan, block_n=block_n)
        elif block_m < plan.block_m:
            plan = dataclasses.replace(plan, block_m=block_m)
        else:
            return None
    return plan


def _vmem_need(plan: Plan, weight: QArray) -> int:
    """Two buffers for each block, and room for the compiler to spill a whole block of every intermediate value."""
    geometry, m, n, k = Geometry.of(weight), plan.block_m, plan.block_n, plan.block_k
    groups = vmem_bytes(geometry.scale_rows(k), n, 4) * (1 if weight.zero is None else 2)
    blocks = vmem_bytes(m, k, plan.left.itemsize) + vmem_bytes(geometry.word_rows(k), n, 4) + groups
    blocks += vmem_bytes(m, n, plan.result.itemsize) + vmem_bytes(m, 1, 4) + vmem_bytes(1, n, 4)
    rows = m * (SUBLANES if plan.variant == "spread" else 1) * max(1, plan.left.itemsize // plan.right.itemsize)
    values = vmem_bytes(rows, k, 4) + vmem_bytes(k, n, plan.right.itemsize) + groups + 2 * vmem_bytes(rows, n, 4)
    return 2 * blocks + vmem_bytes(m, n, 4) + values
