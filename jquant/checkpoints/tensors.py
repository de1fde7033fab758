"""Lazy access to tensors, in a file or in memory."""

import dataclasses
import functools
import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and the fp8 types)
import numpy as np
import safetensors

from jquant.checkpoints import limits
from jquant.checkpoints.open_files import FileMatrix, OpenFile
from jquant.errors import CheckpointError
from jquant.nn.weights import HostWeight

_SAFETENSORS_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """`matrix` is the same tensor, if it can be read in parts."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    matrix: FileMatrix | None = None


@dataclasses.dataclass(frozen=True)
class LazyWeight:
    """A quantized layer's many tensors as one. `decode` takes the layer's number of inputs, if that is known."""

    decode: Callable[[int | None], HostWeight]


type Tensors = Mapping[str, LazyTensor | LazyWeight]


def open_safetensors(path: Path, digest: str | None = None) -> dict[str, LazyTensor]:
    """With a `digest`, the file's metadata must name the same one."""
    file = OpenFile(path)
    length = int(file.read(0, 8).view("<u8")[0])
    try:
        if length > limits.JSON_BYTES:
            raise ValueError(f"its header claims {length:,} bytes, and the limit is {limits.JSON_BYTES:,}")
        # The library checks offsets, shapes and sizes against each other, but gives NumPy no fp8 tensors.
        safetensors.safe_open(path, framework="numpy", backend="pread")
        header = json.loads(file.read(8, length).tobytes())
    except (safetensors.SafetensorError, OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a whole safetensors file ({error!s:.200}); download it again.") from error
    metadata = header.pop("__metadata__", None)
    if digest is not None and metadata != {"digest": digest}:
        raise CheckpointError(f"{path} belongs to another save than the manifest beside it; copy the folder again.")

    def read(name: str) -> np.ndarray:
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise CheckpointError(f"{name} in {path} has the dtype {entry['dtype']}, which is not supported.")
        check_shape(name, entry["shape"])
        start, end = entry["data_offsets"]
        return (
            file.read(8 + length + start, end - start).view(_SAFETENSORS_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        )

    def lazy(name: str, entry: dict[str, Any]) -> LazyTensor:
        shape, start = tuple(entry["shape"]), 8 + length + entry["data_offsets"][0]
        matrix = file.matrix(start, shape, _SAFETENSORS_DTYPES.get(entry["dtype"], ""))
        return LazyTensor(shape, functools.partial(read, name), matrix)

    if not all(isinstance(entry, dict) and isinstance(entry.get("dtype"), str) for entry in header.values()):
        raise CheckpointError(f"The header of {path} is damaged; download it again.")
    return {name: lazy(name, entry) for name, entry in header.items()}


def check_shape(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) > limits.AXES or not math.prod(shape):
        raise CheckpointError(f"{name} has shape {shape!s:.80}; a tensor has up to {limits.AXES} axes, none empty.")


def from_state_dict(state: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """PyTorch tensors, on any device, or NumPy arrays."""

    def read(name: str) -> np.ndarray:
        tensor = state[name]
        check_shape(name, tuple(tensor.shape))
        if isinstance(tensor, np.ndarray):
            return tensor.copy()
        try:
            # As bytes, since PyTorch gives NumPy no bfloat16; and a copy, since the model may go on training.
            content = tensor.detach().reshape(-1).to("cpu", copy=True).contiguous().view(sys.modules["torch"].uint8)
            return content.numpy().view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))
        except (AttributeError, KeyError, RuntimeError, TypeError) as error:
            raise CheckpointError(f"{name} is no plain tensor with data ({error}); load the saved model.") from error

    if strays := [name for name, value in state.items() if not isinstance(name, str) or not hasattr(value, "shape")]:
        raise CheckpointError(f"A state dict maps names to tensors, but {strays[0]!r:.80} is something else.")
    return {name: LazyTensor(tuple(value.shape), functools.partial(read, name)) for name, value in state.items()}
