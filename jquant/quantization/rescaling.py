"""Factors that move between neighbouring layers without changing what the model computes."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from jquant.nn.layer import Layer


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Rescaling:
    """Float32 factors for a layer's weight; None stands for ones.

    Attributes:
        rows: `[N]`, one for each output, which the bias takes too.
        columns: `[K]`, one for each input.
    """

    rows: np.ndarray | None = None
    columns: np.ndarray | None = None

    def part(self, start: int, count: int) -> Self:
        """That of one of several fused projections."""
        return self if self.rows is None else dataclasses.replace(self, rows=self.rows[start : start + count])

    def weight(self, weight: np.ndarray) -> np.ndarray:
        """Of a matrix `[..., N, K]` or a norm's vector."""
        if self.rows is not None:
            weight = np.multiply(weight, self.rows if weight.ndim == 1 else self.rows[:, None], dtype=np.float32)
        return weight if self.columns is None else np.multiply(weight, self.columns, dtype=np.float32)

    def bias(self, bias: np.ndarray | None) -> np.ndarray | None:
        return bias if bias is None or self.rows is None else np.multiply(bias, self.rows, dtype=np.float32)

    def apply(self, layer: Layer) -> None:
        """Changes a float layer in place."""
        if self.rows is not None or self.columns is not None:
            weight, bias = layer.export()
            layer.assign(self.weight(np.asarray(weight)), self.bias(bias), backend=layer.backend)


UNSCALED = Rescaling()


def rescalable(own: Mapping[str, Layer]) -> set[str]:
    """The paths of the float layers that can take factors.

    A weight that two layers share cannot take those of both, and a caller's subclass may do anything with its input.
    """
    weights = {path: id(getattr(layer, layer.weight_name)) for path, layer in own.items()}
    users = collections.Counter(weights.values())
    return {
        path
        for path, layer in own.items()
        if users[weights[path]] == 1 and not layer.is_quantized and type(layer).__module__.startswith("jquant.")
    }


def shrinking(factors: np.ndarray, outputs: int) -> np.ndarray:
    """The `rows` of a layer whose readers have these `columns`. Of a gated projection, the second half is linear."""
    return np.concatenate([np.ones(outputs - len(factors), np.float32), 1 / factors])
