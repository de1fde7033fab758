"""The two forms of file that `torch.save` writes: a zip archive, and before PyTorch 1.6 a stream of pickles."""

import functools
import io
import math
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jquant.checkpoints import limits
from jquant.checkpoints.open_files import OpenFile
from jquant.checkpoints.tensors import LazyTensor, check_shape
from jquant.checkpoints.unpickle import ForeignCodeError, Storage, View, unpickle
from jquant.errors import CheckpointError

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_MAGIC = b"PK\x03\x04"
# A zip entry's header ends with the lengths of the name and the padding that stand between it and the data.
_ENTRY_HEADER = struct.Struct("<26xHH")


def open_torch_file(path: Path) -> dict[str, LazyTensor]:
    file = OpenFile(path)
    try:
        state, starts = _open_archive(file) if file.read(0, 4).tobytes() == _ZIP_MAGIC else _open_stream(file)
        if not isinstance(state, dict) or not all(isinstance(view, View) for view in state.values()):
            raise ValueError("it holds something other than a dict of tensors")
        return {name: _lazy(file, starts[view.storage.key], name, view) for name, view in state.items()}
    except ForeignCodeError as error:
        raise CheckpointError(
            f"{path} is a pickle that uses {error}, which is no part of a tensor, and jquant runs no code from a "
            "checkpoint. If you trust the file, save its tensors as safetensors."
        ) from error
    except (LookupError, NotImplementedError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is not a whole PyTorch file ({error!s:.200}); download it again.") from error


def _open_archive(file: OpenFile) -> tuple[Any, dict[str, int]]:
    """The pickled object, and where each storage starts."""
    with zipfile.ZipFile(file.path) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def start(name: str, size: int) -> int:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size != size:
            raise ValueError(f"its entry {name} is compressed or has the wrong size")
        lengths = _ENTRY_HEADER.unpack(file.read(entry.header_offset, _ENTRY_HEADER.size).tobytes())
        return entry.header_offset + _ENTRY_HEADER.size + sum(lengths)

    def content(name: str) -> bytes:
        if (size := entries[name].file_size) > limits.PICKLE_BYTES:
            raise ValueError(f"its entry {name} is over the limit of {limits.PICKLE_BYTES:,} bytes")
        return file.read(start(name, size), size).tobytes()

    if "byteorder" in entries and content("byteorder") != b"little":
        raise ValueError("it is big-endian")
    storages: dict[str, Storage] = {}
    state = unpickle(io.BytesIO(content("data.pkl")), storages)
    return state, {key: start(f"data/{key}", storage.size) for key, storage in storages.items()}


def _open_stream(file: OpenFile) -> tuple[Any, dict[str, int]]:
    stream = io.BytesIO(file.read(0, min(file.size, limits.PICKLE_BYTES)).data)
    storages: dict[str, Storage] = {}
    if unpickle(stream, storages) != _STREAM_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system, state, keys = (unpickle(stream, storages) for _ in range(4))
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError("it has no list of storages")
    position, starts = stream.tell(), {}
    for key in keys:
        # Each storage follows its number of elements.
        starts[key] = position + 8
        position += 8 + storages[key].size
    if position != file.size:
        raise ValueError(f"it has {file.size:,} bytes in place of {position:,}")
    return state, starts


def _lazy(file: OpenFile, start: int, name: str, view: View) -> LazyTensor:
    item = view.dtype.itemsize
    is_plain = (
        view.strides == (*view.shape[1:], 1) and (view.offset + math.prod(view.shape)) * item <= view.storage.size
    )
    matrix = file.matrix(start + view.offset * item, view.shape, view.dtype.name) if is_plain else None
    return LazyTensor(view.shape, functools.partial(_read, file, start, name, view), matrix)


def _read(file: OpenFile, start: int, name: str, view: View) -> np.ndarray:
    check_shape(name, view.shape)
    item = view.dtype.itemsize
    strides = [stride * item if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    span = item + sum((size - 1) * stride for size, stride in zip(view.shape, strides, strict=True))
    if view.offset * item + span > view.storage.size or math.prod(view.shape) * item > file.size:
        raise CheckpointError(f"{name} in {file.path} has shape {view.shape}, which is more than the file holds.")
    return np.ndarray(view.shape, view.dtype, file.read(start + view.offset * item, span).data, strides=strides)
