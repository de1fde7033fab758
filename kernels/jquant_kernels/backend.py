"""What a backend offers to the dispatch."""

import abc
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation

type MayRound = bool | Literal["int8", "int16"]

_XLA_FUSES = "XLA fuses this well"


def usable_cores() -> int:
    """The number of processors that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Declined(Exception):
    """A backend has no kernel for these operands. The message says why, and plain XLA serves the call."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One way to run an operation. `name` spells out the variant and its tiles, whose height is `m<rows>`."""

    name: str
    run: Callable[..., Any]


class Backend(abc.ABC):
    """A packed layout and the kernels that read it.

    Each operation looks only at the shapes and dtypes of its operands, which the dispatch has checked. It returns its
    candidate kernels, the best guess first, or raises `Declined`. The function of the same name in `reference` gives
    the meaning. Backends carry `QArray.order` along but never apply it.

    Attributes:
        platform: JAX's name for the platform that the kernels lower to.
        sorts_experts: whether `tiled_matmul` finds the tiles that share an expert, so that each row can be a tile.
        adds_residuals: whether a `matmul` kernel takes a fifth operand `[M, N]`, adds it, and gives its dtype.
        interpret: whether kernels run in Pallas' interpreter, with race detection.
    """

    platform: str
    sorts_experts = False
    adds_residuals = False

    def __init__(self, *, interpret: bool = False) -> None:
        self.interpret = interpret

    @abc.abstractmethod
    def pack(self, weight: QArray) -> QArray:
        """Repacks a portable array, or declines its format. NumPy leaves give NumPy leaves; JAX ones are traced."""

    @abc.abstractmethod
    def unpack(self, weight: QArray, rows: jax.Array | None = None) -> QArray:
        """The exact inverse of `pack`. With `rows` `[M]`, only those rows of a matrix, without touching the rest."""

    def place(self, array: np.ndarray) -> jax.Array:
        """Moves a weight from the host to where the kernels read it."""
        return jax.device_put(array)

    @abc.abstractmethod
    def matmul(self, x: jax.Array, weight: QArray, dtype: np.dtype, may_round: MayRound) -> Sequence[Kernel]:
        """`run(x, weight, x_scale, bias)` gives `[M, N]` in `dtype`.

        `x` is `[M, K]`: float with no `x_scale`, or int8 or fp8 with a float32 `x_scale` `[M, 1]`. `bias` is `[N]` or
        None. `may_round` lets the kernel round float activations to int8 in small groups, or both sides to
        bfloat16. "int8" allows only the first, and "int16" only that finer rounding.
        """

    def rounds_to_bfloat16(self, weight: QArray, rows: int, tokens: int) -> bool:
        """Whether it should, for so many rows or more, of which each sequence has `tokens`."""
        return False

    @abc.abstractmethod
    def lookup(self, table: QArray, ids: jax.Array, dtype: np.dtype) -> Sequence[Kernel]:
        """`run(table, ids)` gives rows `[M, K]` in `dtype`, for int32 `ids` `[M]` that are in range."""

    def tiled_matmul(self, x: jax.Array, weight: QArray, may_round: MayRound) -> Sequence[Kernel]:
        """`run(x, weight, experts)` multiplies each tile of `x` `[tiles, R, K]` by its expert, into `[tiles, R, N]`.

        `experts` is int32 `[tiles]`. A tile whose expert is -1 is unused and may give anything.
        """
        raise Declined("no kernel for experts")

    def float_matmul(self, x: jax.Array, weight: jax.Array, transposed: bool) -> Sequence[Kernel]:
        """`run(x, weight)` for `x` `[M, K]` and a float matrix `[K, N]`, or `[N, K]` if `transposed`."""
        raise Declined("XLA multiplies float matrices well")

    def append(self, buffer: jax.Array, new: jax.Array) -> Sequence[Kernel]:
        """`run(buffer, new, starts)` gives the updated buffer, in place."""
        raise Declined("XLA updates the cache in place")

    def attention(
        self, queries: jax.Array, cache: KeyValues, options: AttentionOptions, bias: jax.Array | None
    ) -> Sequence[Kernel]:
        """`run(queries, cache, ends, bias)` gives `[B, T, H, head_dim]`. `bias` is float32 `[B, H, T, S]` or None."""
        raise Declined("no attention kernel")

    # The fusions below stand for several operations, which run one by one if a backend declines.

    def normalize(self, x: jax.Array, norm: Normalization, dtype: DTypeLike = np.float32) -> Kernel:
        """`run(x, norm)` for `x` `[M, K]` computes in float32 and gives `dtype`."""
        raise Declined(_XLA_FUSES)

    def activate(self, x: jax.Array, nonlinearity: Nonlinearity, dtype: DTypeLike = np.float32) -> Kernel:
        """`run(x)`, likewise."""
        raise Declined(_XLA_FUSES)

    def fused_matmul(
        self, x: jax.Array, weight: QArray, nonlinearity: Nonlinearity | None, may_round: MayRound
    ) -> Kernel:
        """`run(x, residual, needed, weight, bias)`: `residual`, unless None, plus the product after any `nonlinearity`.

        `needed` is None or bool `[M]`. The rows that it leaves out may be zeros.
        """
        raise Declined(_XLA_FUSES)

    def feed_forward(self, x: jax.Array, up: QArray, down: QArray, nonlinearity: Nonlinearity) -> Kernel:
        """`run(x, residual, needed, up, up_bias, down, down_bias)`: two products that may round, as above."""
        raise Declined(_XLA_FUSES)

    def take(self, table: jax.Array) -> Kernel:
        """`run(ids, table)` gives `table[ids]`, for int32 `ids` `[M]` that are in range."""
        raise Declined(_XLA_FUSES)

    def split_heads(
        self, heads: jax.Array, kv_heads: int, rotation: Rotation | None, cache: KeyValues | None
    ) -> Kernel:
        """`run(heads, rotation, cache, starts)` gives the queries, and the cache or else new buffers."""
        raise Declined(_XLA_FUSES)
