"""Reads arrays, or some of their rows, out of a file."""

import dataclasses
import math
import os
import weakref
from pathlib import Path

import numpy as np

from jquant.checkpoints.files import reading
from jquant.errors import CheckpointError

# On CPU, JAX reads an array where it lies if it starts on such a boundary.
_ALIGNMENT = 64


class OpenFile:
    """Stays open while tensors refer to it, so they stay whole if the file is replaced.

    It is read and not mapped: mapped pages would stay resident, and add up to a float copy of the model.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, start: int, size: int) -> np.ndarray:
        """`size` bytes from `start`."""
        if min(start, size) < 0 or start + size > self.size:
            raise self._truncated()
        return self.fill(aligned_empty((size,), np.dtype(np.uint8)), start)

    def fill(self, array: np.ndarray, start: int) -> np.ndarray:
        """A contiguous `array`, overwritten with the bytes from `start`."""
        content, done = array.reshape(-1).view(np.uint8), 0
        while done < len(content):
            with reading(self.path):
                count = os.preadv(self._descriptor, [content[done : done + (1 << 30)].data], start + done)
            if not count:
                raise self._truncated()
            done += count
        return array

    def matrix(self, start: int, shape: tuple[int, ...], dtype: str) -> "FileMatrix | None":
        """The row-major tensor at `start`, if it is a float matrix that the file has room for."""
        if len(shape) != 2 or 0 in shape or dtype not in ("float32", "bfloat16", "float16"):
            return None
        fits = 0 <= start <= self.size - math.prod(shape) * np.dtype(dtype).itemsize
        return FileMatrix(self, start, shape, np.dtype(dtype)) if fits else None

    def _truncated(self) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged; download it again.")


@dataclasses.dataclass(frozen=True)
class FileMatrix:
    """A float matrix whose rows are read as they are indexed."""

    file: OpenFile
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        """A run of rows, or those with these numbers."""
        if not isinstance(rows, slice):
            return np.concatenate([self[row : row + 1] for row in rows.tolist()])
        first, end, step = rows.indices(self.shape[0])
        assert step == 1
        return self.fill(aligned_empty((end - first, self.shape[1]), self.dtype), first)

    def fill(self, rows: np.ndarray, first: int = 0) -> np.ndarray:
        return self.file.fill(rows, self.start + first * self.shape[1] * self.dtype.itemsize)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    room = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)
