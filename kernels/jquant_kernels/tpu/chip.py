"""The chip that kernels are planned for, and how they are launched on it."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from jquant_kernels.backend import Declined
from jquant_kernels.bits import round_up

LANES = 128
SUBLANES = 8
# Block 0 in an index map, where a plain 0 would be too wide in JAX's 64-bit mode.
FIRST = np.int32(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    info: pltpu.TpuInfo
    interpret: bool

    @classmethod
    def current(cls, *, interpret: bool) -> "Chip":
        """The abstract mesh's device, else the real one, else v4: what fits and runs there does so on later chips."""
        if not pltpu.is_tpu_device():
            return cls(info=pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 1), interpret=interpret)
        info = pltpu.get_tpu_info()
        if info.generation < 4:
            raise Declined(f"the kernels need TPU v4 or later, not {info.chip_version}")
        return cls(info=info, interpret=interpret)

    @property
    def vmem_limit(self) -> int:
        """Bytes that a kernel may take. XLA keeps its own buffers in the rest."""
        return self.info.vmem_capacity_bytes * 3 // 4

    @property
    def step_bytes(self) -> int:
        """What one core reads in a microsecond: enough to hide a grid step's fixed cost, yet quick to start."""
        return self.info.mem_bw_bytes_per_second // 1_000_000

    def call_options(self, *semantics: Literal["parallel", "arbitrary"]) -> dict[str, Any]:
        # Two cores in a shuffled order expose a grid axis that is wrongly called parallel.
        interpreter = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)
        return {
            "compiler_params": pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=self.vmem_limit),
            "interpret": interpreter if self.interpret else False,
        }


def even_block(size: int, largest: int, unit: int) -> int:
    """All of `size`, or a block of whole units, over half of `largest`, that leaves little of the last block empty."""
    units = max(largest // unit, 1)
    if size <= units * unit:
        return size
    blocks = range(units * unit, units // 2 * unit, -unit)
    return min(blocks, key=lambda block: max(round_up(size, block), size + size // 32))


def vmem_bytes(rows: int, columns: int, itemsize: int) -> int:
    """The size of a matrix in whole vector registers."""
    return round_up(rows * itemsize, SUBLANES * 4) * round_up(columns, LANES)


def arithmetic_dtype(dtype: DTypeLike) -> jnp.dtype:
    """What kernels work in to give `dtype`. TPUs have no float16 vectors."""
    return jnp.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32)


def result_type(shape: tuple[int, ...], dtype: DTypeLike, operands: Any) -> jax.ShapeDtypeStruct:
    """Inside `shard_map`, a kernel's result varies over every mesh axis that one of its operands does."""
    varying = frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(operands)))
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.sharding.ManualAxisType(varying=varying))


def dot(left: jax.Array, right: jax.Array, *, right_axis: int = 0) -> jax.Array:
    """A matrix product with 32-bit sums, given as float32."""
    # By default the matrix unit rounds float32 operands to bfloat16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    sums = jnp.int32 if left.dtype == jnp.int8 else jnp.float32
    product = lax.dot_general(left, right, (((1,), (right_axis,)), ((), ())), precision, sums)
    return product.astype(jnp.float32)
