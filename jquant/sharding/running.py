"""Runs a module's method inside one `shard_map`, where every device sees an ordinary model of its own shards."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jquant import programs
from jquant.cache import Cache
from jquant.errors import InputError
from jquant.nn.layer import layers
from jquant.nn.rounding import DynamicRounding
from jquant.nn.weights import parts_of
from jquant.sharding.devices import Devices
from jquant.sharding.heads import keep_local_heads
from jquant_kernels import KeyValues


@dataclasses.dataclass(frozen=True)
class OnMesh:
    """The placement of a module that can be called from outside."""

    devices: Devices

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return self.devices.mesh

    def run(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if is_on_a_device():
            return method(*arguments, **options)
        if not (current := jax.sharding.get_abstract_mesh()).empty and current != self.mesh.abstract_mesh:
            raise InputError(
                "The model is called under `jax.set_mesh` of a mesh that has other axes, or explicit ones. Call it "
                "outside that, or under `jax.set_mesh(model.mesh)`."
            )
        leaves, structure = jax.tree.flatten((arguments, options))
        arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
        others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        return _run(method, self.devices, structure, others, arrays)

    def specs(self, module: Any) -> dict[int, jax.P]:
        """For the module's own arrays, by their ids."""
        return {}


def is_on_a_device() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


@functools.partial(programs.jit, static_argnums=(0, 1, 2, 3))
def _run(
    method: Callable[..., Any], devices: Devices, structure: Any, others: tuple[Any, ...], arrays: list[Any]
) -> Any:
    """Results are whole on every device, so that any process can read them. Only keys and values stay split."""

    def rebuilt(arrays: list[Any]) -> Any:
        return structure.unflatten(
            other if array is None else array for array, other in zip(arrays, others, strict=True)
        )

    call = rebuilt(arrays)
    modules = _nodes(call, nnx.Module)
    found = [layer for module in modules for _, layer in layers(module)]
    specs = {id(leaf): jax.P() for leaf in jax.tree.leaves(modules)}
    for layer in found:
        specs |= layer.placement.specs(layer) if isinstance(layer.placement, OnMesh) else {}
    batched = {id(array): len(array) for array in arrays if array is not None and array.ndim and id(array) not in specs}
    batch, padding = _batch_split(devices, set(batched.values()), found, has_cache=bool(_nodes(call, Cache)))
    by_rows, by_heads = jax.P(batch or None), jax.P(batch or None, devices.model or None)
    specs |= dict.fromkeys(batched, by_rows) | {id(leaf): by_heads for leaf in jax.tree.leaves(_nodes(call, KeyValues))}
    in_specs = [None if array is None else specs.get(id(array), jax.P()) for array in arrays]
    # Copies of the last row, since a row of zeros may be no valid input.
    arrays = [_with_rows(array, padding) if padding and id(array) in batched else array for array in arrays]
    structures: list[Any] = []

    def on_device(arrays: list[Any]) -> tuple[dict[int, Any], ...]:
        arguments, options = rebuilt(arrays)
        for module in _nodes((arguments, options), nnx.Module):
            keep_local_heads(module, devices)
        results, result_structure = jax.tree.flatten(method(*arguments, **options), _is_buffers)
        structures.append(result_structure)
        return tuple({i: each for i, each in enumerate(results) if _kind(each) == kind} for kind in range(3))

    # Kernels are opaque, so JAX could not tell which of their results are the same on all devices.
    mapped = jax.shard_map(
        on_device, mesh=devices.mesh, in_specs=(in_specs,), out_specs=(jax.P(), by_rows, by_heads), check_vma=False
    )
    scalars, rows, buffers = mapped(arrays)
    rows = jax.lax.with_sharding_constraint(rows, jax.NamedSharding(devices.mesh, jax.P()))
    results = scalars | jax.tree.map(lambda array: array[: len(array) - padding], rows) | buffers
    return structures[0].unflatten(results[index] for index in range(len(results)))


def _batch_split(
    devices: Devices, sizes: set[int], found: list[Any], *, has_cache: bool
) -> tuple[tuple[str, ...], int]:
    """The axes that split the batch, and the rows that it needs for that. A cache cannot be padded in place."""
    count = devices.count(devices.batch)
    inputs = (part.inputs for layer in found for part in parts_of(layer.stored_weight()))
    if any(isinstance(rounding, DynamicRounding) and rounding.per_tensor for rounding in inputs):
        # One scale serves the whole batch, so each device needs all of it.
        return (), 0
    if all(size % count == 0 for size in sizes):
        return devices.batch, 0
    return ((), 0) if has_cache or len(sizes) > 1 else (devices.batch, -min(sizes) % count)


def _with_rows(array: jax.Array, count: int) -> jax.Array:
    return jnp.concatenate([array, array[-1:].repeat(count, axis=0)])


def _nodes(tree: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind | nnx.Module))
    return [node for node in nodes if isinstance(node, kind)]


def _kind(result: jax.Array | KeyValues) -> int:
    """0 for a scalar, 1 for rows, and 2 for rows of heads."""
    return 2 if isinstance(result, KeyValues) else min(result.ndim, 1)


def _is_buffers(node: object) -> bool:
    return isinstance(node, KeyValues)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)
