"""Keeps memory busy between kernels: a waiting helper fetches its share of the weights that come next.

A decode step reads the same matrices in the same order every time, so the matrix that followed this one last time is
the forecast. A wrong forecast costs only a useless prefetch, which cannot fault, so nothing here needs a lock.
"""

import numpy as np

from jquant_kernels.cpu.codegen.flow import when
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Pointer, Variable, static
from jquant_kernels.cpu.codegen.values import Value, minimum

_SLOT_BITS = 13
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - (1 << 64)
# Half of a second-level cache.
_MOST_BYTES = 512 << 10
_LINES_PER_TURN = 16
_SPAN = np.dtype([("start", np.int64), ("size", np.int64)])
_HISTORY = np.dtype([("last", np.int64), ("successors", _SPAN, 1 << _SLOT_BITS)])


class History:
    def __init__(self) -> None:
        self._state = static("history", _HISTORY)

    def record(self, start: Value, size: Value) -> None:
        """Notes that these bytes are being read. One thread calls this at a time."""
        successor = self.forecast()
        with when(~(successor["start"].load().equals(start) & successor["size"].load().equals(size))):
            successor["start"].atomic_store(start)
            successor["size"].atomic_store(size)
        self._state["last"].atomic_store(start)

    def forecast(self) -> Pointer:
        mixed = self._state["last"].atomic_load() * _GOLDEN_RATIO
        return self._state["successors"] + (mixed >> 64 - _SLOT_BITS & (1 << _SLOT_BITS) - 1)


class Reader:
    """One helper's place in the forecast weights."""

    def __init__(self, history: History, thread: Value, threads: Value) -> None:
        self._history, self._thread, self._threads = history, thread, threads
        self._start, self._next, self._end = Variable(0), Variable(0), Variable(0)

    def aim(self) -> None:
        """Turns to the newest forecast; under the same one, it goes on where it stopped."""
        forecast = self._history.forecast()
        start, share = forecast["start"].atomic_load(), forecast["size"].atomic_load() // self._threads
        with when(~start.equals(self._start.value)):
            self._start.value, self._next.value = start, start + share * self._thread
            self._end.value = self._next.value + minimum(share, _MOST_BYTES)

    def fetch_some(self) -> None:
        with when(self._next.value < self._end.value):
            for line in range(_LINES_PER_TURN):
                (Pointer.at(self._next.value, np.uint8) + line * CACHE_LINE).prefetch()
            self._next.value += _LINES_PER_TURN * CACHE_LINE
