"""Picks the kernel and its variant for each call."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.backend import Backend, Declined, Kernel
from jquant_kernels.cpu import layout
from jquant_kernels.cpu.codegen.isa import InstructionSet, host_instruction_sets
from jquant_kernels.cpu.codegen.vectors import FLOAT_DTYPES
from jquant_kernels.cpu.lookup import Lookup
from jquant_kernels.cpu.matmul import Matmul
from jquant_kernels.cpu.memory import Allocator
from jquant_kernels.cpu.weights import Encoding
from jquant_kernels.qarray import QArray

_ALLOCATOR = Allocator()


class CpuBackend(Backend):
    """Vector kernels that are generated for `isa`, by default the best that this processor runs."""

    platform = "cpu"

    def __init__(self, *, interpret: bool = False, isa: InstructionSet | None = None) -> None:
        super().__init__(interpret=interpret)
        self.isa = isa or host_instruction_sets()[0]

    def pack(self, weight: QArray) -> QArray:
        return layout.pack(weight)

    def unpack(self, weight: QArray, rows: jax.Array | None = None) -> QArray:
        return layout.unpack(weight, rows)

    def place(self, array: np.ndarray) -> jax.Array:
        return _ALLOCATOR.place(array)

    def matmul(self, x: jax.Array, weight: QArray, dtype: np.dtype, may_round: bool) -> Sequence[Kernel]:
        _require_float(dtype)
        plain, biased = (self._matmul(x, weight, may_round, has_bias=has_bias) for has_bias in (False, True))

        def run(x: jax.Array, weight: QArray, x_scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
            return (plain if bias is None else biased)(x[None], weight, x_scale, bias)[0].astype(dtype)

        return [Kernel(plain.name, run)]

    def tiled_matmul(self, x: jax.Array, weight: QArray, may_round: bool) -> Sequence[Kernel]:
        _require_float(x.dtype)
        handler = self._matmul(x, weight, may_round, has_bias=False)
        return [Kernel(handler.name, lambda x, weight, experts: handler(x, weight, experts=experts).astype(x.dtype))]

    def lookup(self, table: QArray, ids: jax.Array, dtype: np.dtype) -> Sequence[Kernel]:
        handler = Lookup(isa=self.isa, encoding=Encoding.of(table))
        return [Kernel(handler.name, lambda table, ids: handler(table, ids).astype(dtype))]

    def _matmul(self, x: jax.Array, weight: QArray, may_round: bool, *, has_bias: bool) -> Matmul:
        inputs: Literal["float", "rounded", "int8"] = "float"
        if x.dtype == jnp.int8 and weight.format.kind == "int":
            inputs = "int8"
        elif may_round and weight.format.kind in ("int", "table"):
            inputs = "rounded"
        most_rows, width = self.isa.tile
        height = min(most_rows, 1 << (x.shape[-2] - 1).bit_length())
        return Matmul(
            isa=self.isa,
            encoding=Encoding.of(weight),
            inputs=inputs,
            height=height,
            width=1 if height == 1 else width,
            has_bias=has_bias,
            is_stack=weight.ndim == 3,
        )


def _require_float(*dtypes: np.dtype) -> None:
    if any(dtype not in FLOAT_DTYPES for dtype in dtypes):
        raise Declined("CPU kernels take float32, float16 and bfloat16")
