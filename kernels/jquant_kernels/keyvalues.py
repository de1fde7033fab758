"""The key/value buffers of one attention layer, and the options of attention over them."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jquant_kernels.errors import OperandError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class KeyValues:
    """Keys and values `[B, kv_heads, S, head_dim]`. Each sequence fills its slots from 0, so a slot is a position.

    Int8 buffers have a float32 scale `[B, kv_heads, S]` for each slot.
    """

    keys: jax.Array
    values: jax.Array
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None

    @classmethod
    def zeros(cls, batch: int, kv_heads: int, capacity: int, head_dim: int, dtype: DTypeLike) -> "KeyValues":
        # Each leaf is its own buffer, or they could not all be donated.
        def scale() -> jax.Array | None:
            return jnp.zeros((batch, kv_heads, capacity), jnp.float32) if jnp.dtype(dtype) == jnp.int8 else None

        shape = (batch, kv_heads, capacity, head_dim)
        return cls(keys=jnp.zeros(shape, dtype), values=jnp.zeros(shape, dtype), key_scale=scale(), value_scale=scale())

    @classmethod
    def of(cls, keys: jax.Array, values: jax.Array) -> "KeyValues":
        """Buffers that hold just these keys and values `[B, T, kv_heads, head_dim]`."""
        return cls(keys=keys.swapaxes(1, 2), values=values.swapaxes(1, 2))

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """Scores are `soft_cap * tanh(scale * q.k / soft_cap) + bias`.

    Attributes:
        causal: whether a query sees only slots up to its own.
        window: a query sees slots less than this far behind it, its own included.
        packed: whether a row holds several sequences, one after another. Query `t` then stands at slot `t`, and `ends`
            is `[B, T, 2]`: the first slot and the end of each query's sequence.
        may_round: whether a CPU kernel may multiply with 16 bits of precision, which is about as exact as float16.
    """

    scale: float
    causal: bool = True
    window: int | None = None
    soft_cap: float | None = None
    packed: bool = False
    may_round: bool = False

    def __post_init__(self) -> None:
        for name, value in (("window", self.window), ("soft_cap", self.soft_cap)):
            if value is not None and not value > 0:
                raise OperandError(f"{name} is {value}; use a positive number, or None.")
