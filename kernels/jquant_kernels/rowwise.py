"""What a model does to each row between its products: norms, activations and rotations."""

import dataclasses
from typing import Literal, get_args

import jax

from jquant_kernels.errors import OperandError

FunctionName = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh", "identity"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Normalization:
    """RMS normalization, or layer normalization if `centered`, and then `scale` and `bias` `[K]`."""

    scale: jax.Array
    bias: jax.Array | None = None
    epsilon: float = dataclasses.field(metadata={"static": True})
    centered: bool = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Nonlinearity:
    """An activation function. If `gated`, it takes the first half of a row, and is multiplied by the second."""

    function: FunctionName
    gated: bool = False

    def __post_init__(self) -> None:
        if self.function not in get_args(FunctionName):
            raise OperandError(f"Unknown function {self.function!r}; use {', '.join(get_args(FunctionName))}.")

    def __str__(self) -> str:
        return f"gated-{self.function}" if self.gated else self.function

    @property
    def parts(self) -> int:
        """How many times as wide as the output the input is."""
        return 2 if self.gated else 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rotation:
    """Turns features `i` and `i + R` of each head together. `cos` and `sin` are `[B or 1, T, R]`."""

    cos: jax.Array
    sin: jax.Array
