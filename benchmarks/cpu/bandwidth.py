"""How fast these threads can read memory, which bounds batch-1 decoding. A limit is the best pass seen."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cpu.contest import Sample

# Far more than a processor's caches hold. NumPy asks for huge pages for such an array.
_BYTES = 1 << 29
_ROW = 4096
_PASSES = 8


def memory_reader(_: Path, threads: int) -> Callable[[], Sample]:
    matrix = np.ones((_BYTES // 4 // _ROW, _ROW), np.float32)
    pool, shares = ThreadPoolExecutor(threads), np.array_split(matrix.view(np.int32), threads)
    # Processors differ in whether one stream a thread is faster, or the several of BLAS.
    readers: dict[str, Callable[[], object]] = {
        "a maximum": lambda: list(pool.map(np.max, shares)),
        "a matrix-vector product": functools.partial(np.dot, matrix, matrix[0]),
    }

    def speed(read: Callable[[], object]) -> float:
        start = time.perf_counter()
        read()
        return _BYTES / (time.perf_counter() - start) / 1e9

    def measure() -> Sample:
        speeds = {name: max(speed(read) for _ in range(_PASSES)) for name, read in readers.items()}
        return Sample(
            figures={"GB/s": max(speeds.values())}, output=", ".join(f"{n} {s:.0f}" for n, s in speeds.items())
        )

    return measure
