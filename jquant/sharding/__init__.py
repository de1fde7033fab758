"""Spreads a model over a mesh of devices: tensor parallelism, data parallelism and fully sharded weights."""

from jquant.sharding.devices import Devices, MeshLike, resolve_mesh
from jquant.sharding.plan import place_modules

__all__ = ["Devices", "MeshLike", "place_modules", "resolve_mesh"]
