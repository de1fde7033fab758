"""What modules ask of a mesh. `jquant.sharding` answers; on one device a module's `placement` is None."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, cast

import jax
import numpy as np

from jquant.nn.weights import HostWeight, Weight


class Placement(Protocol):
    """Where a module runs."""

    @property
    def mesh(self) -> jax.sharding.Mesh: ...

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls `method` on each device, with its shards of the modules and its rows of the arrays."""


class LayerPlacement(Placement, Protocol):
    """How a layer's weight is spread over the devices."""

    def store(self, layer: Any, weight: Weight, bias: np.ndarray | None) -> None:
        """Splits, packs and places the weight and the bias."""

    def export(self, layer: Any) -> tuple[HostWeight, np.ndarray | None]:
        """The inverse of `store`."""

    def local_shapes(self, layer: Any) -> Any:
        """The weight that one device's kernel reads, with shapes for leaves."""

    def multiply(self, layer: Any, x: jax.Array, *routing: jax.Array) -> jax.Array:
        """`layer.product` on this device's shard, and the exchanges around it."""

    def look_up(self, layer: Any, ids: jax.Array) -> jax.Array:
        """`layer.rows` likewise."""

    def describe(self) -> str: ...


def on_mesh[Method: Callable[..., Any]](method: Method) -> Method:
    """Marks a way into a module. Its arrays, and those of its result, lead with the batch."""

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        if (placement := getattr(self, "placement", None)) is None:
            return method(self, *arguments, **options)
        return placement.run(method, self, *arguments, **options)

    return cast(Method, call)
