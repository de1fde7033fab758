"""What the TPU kernels offer to the dispatch."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from jquant_kernels.backend import Backend, Declined, Kernel, MayRound
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.tpu import layout
from jquant_kernels.tpu.attention import attention_kernels
from jquant_kernels.tpu.chip import Chip
from jquant_kernels.tpu.lookup import lookup_kernels
from jquant_kernels.tpu.matmul import matmul, tiled_matmul
from jquant_kernels.tpu.plans import matmul_plans


class TpuBackend(Backend):
    """Activations are never rounded here, whatever `may_round` allows."""

    platform = "tpu"

    def pack(self, weight: QArray) -> QArray:
        return layout.pack(weight)

    def unpack(self, weight: QArray, rows: jax.Array | None = None) -> QArray:
        return layout.unpack(weight, rows)

    def matmul(self, x: jax.Array, weight: QArray, dtype: np.dtype, may_round: MayRound) -> Sequence[Kernel]:
        chip = Chip.current(interpret=self.interpret)
        return [
            Kernel(plan.name, functools.partial(matmul, dtype=dtype, plan=plan, chip=chip))
            for plan in matmul_plans(x, weight, dtype, chip)
        ]

    def tiled_matmul(self, x: jax.Array, weight: QArray, may_round: MayRound) -> Sequence[Kernel]:
        chip = Chip.current(interpret=self.interpret)
        return [
            Kernel(plan.name, functools.partial(tiled_matmul, plan=plan, chip=chip))
            for plan in matmul_plans(x, weight, x.dtype, chip)
        ]

    def lookup(self, table: QArray, ids: jax.Array, dtype: np.dtype) -> Sequence[Kernel]:
        return lookup_kernels(table, ids.shape[0], dtype, Chip.current(interpret=self.interpret))

    def attention(
        self, queries: jax.Array, cache: KeyValues, options: AttentionOptions, bias: jax.Array | None
    ) -> Sequence[Kernel]:
        if bias is not None:
            raise Declined("the TPU attention kernel takes no bias")
        return attention_kernels(queries, cache, options, Chip.current(interpret=self.interpret))
