"""Puts weights on huge pages, which memory streams from faster.

Most weights are smaller than a huge page, so they share slabs. Only the weights keep a slab alive, and each gives its
own pages back when it is dropped.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable

import jax
import numpy as np

from jquant_kernels.bits import round_up
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE

_HUGE_PAGE = 2 << 20
# Address space only: a page takes memory once it is written.
_SLAB_BYTES = 256 << 20
_SMALLEST_SHARED = 16 << 10


class _Slab(mmap.mmap):
    used: int

    def advise(self, advice: str, start: int, end: int) -> None:
        # Advice is a hint, which not every system has or takes.
        if hasattr(mmap, advice) and start < end:
            with contextlib.suppress(OSError):
                self.madvise(getattr(mmap, advice), start, end - start)


class Allocator:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_slab: Callable[[], _Slab | None] = lambda: None

    def place(self, array: np.ndarray) -> jax.Array:
        """A copy of `array` that JAX reads where it lies."""
        device = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
        if array.nbytes < _SMALLEST_SHARED:
            return jax.device_put(np.array(array), device)
        copy = self._allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return jax.device_put(copy, device, may_alias=True)

    def _allocate(self, size: int) -> np.ndarray:
        with self._lock:
            slab = self._open_slab()
            if slab is None or slab.used + size > len(slab):
                slab = _new_slab(max(size, _SLAB_BYTES))
                self._open_slab = weakref.ref(slab)
            start = slab.used
            slab.used += round_up(size, CACHE_LINE)
        # NumPy makes this the base of every view, so it lives exactly as long as the weight.
        room = np.frombuffer(slab, np.uint8, size, start)
        own_pages = round_up(start, mmap.PAGESIZE), (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        weakref.finalize(room, slab.advise, "MADV_DONTNEED", *own_pages).atexit = False
        return room


def _new_slab(size: int) -> _Slab:
    slab = _Slab(-1, round_up(size, _HUGE_PAGE) + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    slab.used = -np.frombuffer(slab, np.uint8).ctypes.data % _HUGE_PAGE
    slab.advise("MADV_HUGEPAGE", 0, len(slab))
    return slab
