"""Keeps a helper off its caller's core.

Linux often wakes a thread on the core of its waker while another is idle, and then keeps waking it there. The two take
turns until the scheduler balances them, which takes longer than a short program runs.
"""

import numpy as np

from jquant_kernels.cpu.codegen.flow import call, when
from jquant_kernels.cpu.codegen.isa import InstructionSet
from jquant_kernels.cpu.codegen.pointers import stack
from jquant_kernels.cpu.codegen.values import Value, constant

# As many as the C library's `cpu_set_t` holds.
_MASK_WORDS, _WORD_BITS = 16, 64


class Cores:
    def __init__(self, isa: InstructionSet) -> None:
        self._can_move = "linux" in isa.triple

    def current(self) -> Value:
        """The number of the core that this thread is on, or -1."""
        return _call_for_int("sched_getcpu") if self._can_move else constant(-1)

    def leave(self, core: Value) -> None:
        """If this thread is on `core`, moves it to another that it may use. Its affinity ends as it was."""
        if not self._can_move:
            return
        mask, size = stack(np.int64, _MASK_WORDS), 8 * _MASK_WORDS
        is_there = self.current().equals(core) & (core >= 0) & (core < _MASK_WORDS * _WORD_BITS)
        with when(is_there), when(_call_for_int("sched_getaffinity", 0, size, mask.address).equals(0)):
            word = mask + core // _WORD_BITS
            allowed = word.load()
            for bits in (allowed & ~(constant(1) << core % _WORD_BITS), allowed):
                word.store(bits)
                call("sched_setaffinity", 0, size, mask)


def _call_for_int(name: str, *arguments: Value | int) -> Value:
    return call(name, *arguments).astype(np.int32).astype(np.int64)
