"""A mesh, and what each of its axes is for."""

import dataclasses
import math
import re
from collections.abc import Mapping

import jax
from jax.sharding import AxisType, Mesh

from jquant.errors import InputError

type MeshLike = Mesh | Mapping[str, int] | str

# From the axis that exchanges least to the one that needs the fastest links, which neighbouring devices have.
_AXES = ("data", "fsdp", "model", "tensor")
_EXAMPLE = "such as 'model=4' or {'data': 2, 'model': 2}"


@dataclasses.dataclass(frozen=True)
class Devices:
    """Each property names the axes that have more than one device for a purpose."""

    mesh: Mesh

    @property
    def model(self) -> tuple[str, ...]:
        """Split the matrices, and each computes with its shard."""
        return self._axes("model", "tensor")

    @property
    def fsdp(self) -> tuple[str, ...]:
        """Split the packed bytes of each shard, and gather them for each use."""
        return self._axes("fsdp")

    @property
    def batch(self) -> tuple[str, ...]:
        return self._axes("data", "fsdp")

    def count(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def _axes(self, *names: str) -> tuple[str, ...]:
        return tuple(name for name in names if self.mesh.shape.get(name, 1) > 1)


def resolve_mesh(mesh: MeshLike | None) -> Devices | None:
    """Checks a mesh, or makes one of the first devices. One size may be -1, for all that are left."""
    if mesh is None:
        return None
    sizes = _parsed(mesh) if isinstance(mesh, str) else mesh.shape if isinstance(mesh, Mesh) else mesh
    if not isinstance(sizes, Mapping) or not sizes:
        raise InputError(f"mesh is {mesh!r:.80}; pass a jax.sharding.Mesh, or the size of each axis, {_EXAMPLE}.")
    if any(name not in _AXES for name in sizes) or {"model", "tensor"} <= sizes.keys():
        raise InputError(
            f"The mesh has the axes {', '.join(map(repr, sizes))}; name them 'data', 'fsdp' and 'model' (or 'tensor')."
        )
    given = mesh if isinstance(mesh, Mesh) else _of_first_devices(sizes)
    if not given.local_devices:
        raise InputError(f"The mesh has no device of process {jax.process_index()}; use the devices of every process.")
    # With explicit axes, every operation on a result would have to name its own sharding.
    return Devices(Mesh(given.devices, given.axis_names, (AxisType.Auto,) * len(sizes)))


def _parsed(text: str) -> dict[str, int] | None:
    matches = [re.fullmatch(r"\s*(\w+)\s*=\s*(-?\d{1,9})\s*", item) for item in text.split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    return sizes if len(sizes) == len(matches) else None


def _of_first_devices(sizes: Mapping[str, int]) -> Mesh:
    names, devices = tuple(sorted(sizes, key=_AXES.index)), jax.devices()
    shape = [sizes[name] for name in names]
    if shape.count(-1) > 1 or any(type(size) is not int or (size < 1 and size != -1) for size in shape):
        raise InputError(f"The mesh has the sizes {dict(sizes)}; use positive whole numbers, and -1 at most once.")
    if (fixed := abs(math.prod(shape))) > len(devices):
        raise InputError(
            f"The mesh needs {fixed} devices, but JAX has {len(devices)}; use a smaller one. For virtual CPU devices, "
            f"set JAX_NUM_CPU_DEVICES={fixed}."
        )
    shape = [len(devices) // fixed if size == -1 else size for size in shape]
    return jax.make_mesh(shape, names, (AxisType.Auto,) * len(names), devices=devices[: math.prod(shape)])
