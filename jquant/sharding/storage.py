"""Shards on their devices. Each leaf is one JAX array, in which the shards' leaves follow each other along axis 0."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jquant_kernels
from jquant import programs
from jquant.sharding.devices import Devices
from jquant_kernels.bits import AnyArray, pad_to_multiple
from jquant_kernels.dispatch.transforms import not_before


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage:
    """Where the arrays of a pytree lie.

    Attributes:
        model: the axes along which shards differ.
        fsdp: the axes over which the bytes of one shard are spread.
        shapes: those of one shard's leaves, once there are any.
    """

    devices: Devices
    model: tuple[str, ...] = ()
    fsdp: tuple[str, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()

    @property
    def spec(self) -> jax.P:
        return jax.P(self.model + self.fsdp) if self.model or self.fsdp else jax.P()

    def put(self, shard: Callable[[int], Any], backend: str) -> tuple["Storage", Any]:
        """Asks for this process's shards one at a time, and sends each straight to the devices that hold it."""
        mesh, pieces = self.devices.mesh, self.devices.count(self.fsdp)
        sharding, count = jax.NamedSharding(mesh, self.spec), self.devices.count(self.model) * pieces
        held_by: Any = sharding.addressable_devices_indices_map((count,))
        slots = {device: divmod(rows.start or 0, pieces) for device, (rows,) in held_by.items()}
        placed = []
        for index in sorted({index for index, _ in slots.values()}):
            leaves, structure = jax.tree.flatten(shard(index))
            shapes, split = tuple(leaf.shape for leaf in leaves), [_in_pieces(leaf, pieces) for leaf in leaves]
            for device, (held, piece) in slots.items():
                if held == index:
                    placed.append([_on_device(each[piece], device, backend) for each in split])
            del leaves, split
        arrays = [
            jax.make_array_from_single_device_arrays((count * len(each[0]), *each[0].shape[1:]), sharding, list(each))
            for each in zip(*placed, strict=True)
        ]
        return dataclasses.replace(self, shapes=shapes), jax.tree.unflatten(structure, arrays)

    def get(self, tree: Any) -> list[Any]:
        """Every shard, on the host. If the mesh spans processes, all of them must call this."""
        if not all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree)):
            tree = _replicated(tree, self.devices)
        leaves, structure = jax.tree.flatten(tree)
        # Through a copy, since JAX would keep the result on the host for as long as the array lives.
        split = [np.split(np.asarray(jnp.copy(leaf)), self.devices.count(self.model)) for leaf in leaves]
        return [self._whole(structure, shard) for shard in zip(*split, strict=True)]

    def gathered(self, tree: Any, signal: jax.Array) -> Any:
        """Inside `shard_map`: this device's shard, still packed. It is not gathered before `signal` is known."""
        if not self.fsdp:
            return tree
        # Or XLA would gather every layer at the start, and keep them all through a whole decode loop.
        leaves, structure = jax.tree.flatten(not_before(signal.astype(jnp.float32), tree))
        return self._whole(structure, lax.all_gather(leaves, self.fsdp, tiled=True))

    def abstract(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, map(jax.ShapeDtypeStruct, self.shapes, (leaf.dtype for leaf in leaves)))

    def _whole(self, structure: Any, leaves: Any) -> Any:
        def shaped(leaf: AnyArray, shape: tuple[int, ...]) -> AnyArray:
            return leaf if leaf.shape == shape else leaf[: math.prod(shape)].reshape(shape)

        return structure.unflatten(map(shaped, leaves, self.shapes))


def _in_pieces(leaf: np.ndarray, count: int) -> list[np.ndarray]:
    """Along axis 0 if that divides, which leaves a device's tiling as it is."""
    return np.split(pad_to_multiple(leaf.ravel(), count) if len(leaf) % count else leaf, count)


def _on_device(array: np.ndarray, device: Any, backend: str) -> jax.Array:
    with jax.default_device(device):
        return jax.device_put(jquant_kernels.place(array, backend), device)


@functools.partial(programs.jit, static_argnums=1)
def _replicated(tree: Any, devices: Devices) -> Any:
    return lax.with_sharding_constraint(tree, jax.NamedSharding(devices.mesh, jax.P()))
