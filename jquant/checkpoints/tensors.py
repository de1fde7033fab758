"""Lazy access to the tensors of a checkpoint."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the dtype bfloat16)
import numpy as np
import safetensors

from jquant.checkpoints.files import Files
from jquant.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def open_tensors(files: Files) -> dict[str, LazyTensor]:
    if (single := files.find("model.safetensors")) is not None:
        return open_safetensors(single)
    index = files.read_json("model.safetensors.index.json")
    if index is None:
        raise CheckpointError(f"{files.source} has neither model.safetensors nor model.safetensors.index.json.")
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(f"The index of {files.source} needs a weight_map from tensor names to file names.")
    tensors: dict[str, LazyTensor] = {}
    for shard in sorted(set(shards.values())):
        if (path := files.find(shard)) is None:
            raise CheckpointError(f"The shard {shard} of {files.source} is missing; download it again.")
        tensors |= {name: tensor for name, tensor in open_safetensors(path).items() if shards.get(name, shard) == shard}
    return tensors


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    try:
        # Mapped pages would stay resident, and add up to a float copy of the model.
        file = safetensors.safe_open(path, framework="numpy", backend="pread")
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error}); download it again.") from error
    names = file.keys()
    return {
        name: LazyTensor(tuple(file.get_slice(name).get_shape()), functools.partial(file.get_tensor, name))
        for name in names
    }
