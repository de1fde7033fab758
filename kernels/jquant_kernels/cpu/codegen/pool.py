"""Shares a kernel's tasks among the threads of XLA's own pool, so that the two never compete for cores.

Each thread gets a run of neighbouring tasks, so that it reads one stream of memory, and claims half of what is left at
a time from the front; a thread that runs out claims others' from the back. The caller is thread 0 and can finish the
job alone, so it only ever waits for tasks that were claimed. The others are helpers, which XLA runs when it has a
thread to spare. One job has them at a time, and a caller that finds them taken works alone.
"""

import ctypes
import functools
import os
import time

import numpy as np

from jquant_kernels.backend import usable_cores
from jquant_kernels.cpu.codegen import abi, jit
from jquant_kernels.cpu.codegen.affinity import Cores
from jquant_kernels.cpu.codegen.flow import call, finish, function, loop, repeat, when
from jquant_kernels.cpu.codegen.isa import InstructionSet, Portable
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack, static
from jquant_kernels.cpu.codegen.read_ahead import History, Reader
from jquant_kernels.cpu.codegen.values import Value, constant, effect, maximum, minimum, where
from jquant_kernels.errors import OperandError

RUN, CONFIGURE, _HELP = "jquant_pool_run", "jquant_pool_configure", "jquant_pool_help"
MOST_THREADS = 256
# A helper waits this long for another job: more than the gaps between the kernels of a decode step, and little beside
# the fusions that XLA would want its thread for.
_LINGER_NANOSECONDS = 20_000
# Then it returns in any case, so that other programs get their turn.
_LIFETIME_NANOSECONDS = 10_000_000
_SPINS_PER_YIELD = 256


def _alone_in_line(*names: str) -> np.dtype:
    return np.dtype({"names": names, "formats": [np.int64] * len(names), "itemsize": 128})


_STATE = np.dtype(
    [
        ("settings", _alone_in_line("threads", "clock")),
        ("caller", _alone_in_line("is_busy")),
        ("job", _alone_in_line("number", "threads", "frame", "task", "captured", "core")),
        ("progress", _alone_in_line("done")),
        # The first task that is left is in the high half, and the end in the low half.
        ("runs", _alone_in_line("bounds"), MOST_THREADS),
        ("is_scheduled", np.int64, MOST_THREADS),
    ]
)


def thread_count() -> int:
    """`JQUANT_NUM_THREADS`, or else the number of processors that this process may run on."""
    setting = os.environ.get("JQUANT_NUM_THREADS")
    if not setting:
        return min(usable_cores(), MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise OperandError(f"JQUANT_NUM_THREADS is {setting!r}; use a whole number from 1 to {MOST_THREADS}.")
    return int(setting)


@functools.cache
def symbols() -> dict[str, int]:
    """Loads the pool's code, and gives what kernels are linked against."""
    threads, isa = thread_count(), Portable()
    addresses = jit.link(jit.cached_object(source(isa), isa), (RUN, CONFIGURE), {})
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(addresses[CONFIGURE])(threads, time.CLOCK_MONOTONIC)
    return {RUN: addresses[RUN]}


def source(isa: InstructionSet) -> str:
    module = Module()
    with function(module, CONFIGURE, 2) as (threads, clock):
        settings = _Pool(isa).settings
        settings["threads"].store(threads)
        settings["clock"].store(clock)
    with function(module, _HELP, 1) as (thread,):
        _Pool(isa).help(thread)
    with function(module, RUN, 6) as arguments:
        _Pool(isa).run(*arguments)
    return str(module)


class _Pool:
    def __init__(self, isa: InstructionSet) -> None:
        self.pause = ("x86.sse2.pause",) if isa.architecture == "x86_64" else ("aarch64.isb", "i32 15")
        self.state = static("state", _STATE)
        self.settings, self.job, self.done = self.state["settings"], self.state["job"], self.state["progress"]["done"]
        self.history, self.cores = History(), Cores(isa)

    def run(
        self, frame: Value, task: Value, captured: Value, count: Value, weights: Value, weight_bytes: Value
    ) -> None:
        is_busy, threads = self.state["caller"]["is_busy"], minimum(count, self.settings["threads"].load())
        with when((threads > 1) & (count < 1 << 31)), when(is_busy.compare_and_swap(0, 1)):
            self.done.atomic_store(0)
            with when(weight_bytes > 0):
                self.history.record(weights, weight_bytes)
            job = {"threads": threads, "frame": frame, "task": task, "captured": captured, "core": self.cores.current()}
            for name, value in job.items():
                self.job[name].atomic_store(value)
            for thread in loop(0, threads):
                first, end = count * thread // threads, count * (thread + 1) // threads
                (self.state["runs"] + thread)["bounds"].atomic_store(first << 32 | end)
            self.job["number"].atomic("add", 1)
            others = count - self._work(constant(0))
            with repeat() as leave_if:
                for _ in loop(0, _SPINS_PER_YIELD):
                    leave_if(self.done.atomic_load().equals(others))
                    effect(*self.pause)
                # The helper may be waiting for this very core.
                call("sched_yield")
            is_busy.atomic_store(0)
            finish()
        for index in loop(0, count):
            call(Pointer.at(task, np.uint8), captured, index)

    def help(self, thread: Value) -> None:
        retirement, is_scheduled = self._now() + _LIFETIME_NANOSECONDS, self.state["is_scheduled"] + thread
        reader = Reader(self.history, thread, self.settings["threads"].load())
        with repeat() as retire_if:
            seen = self.job["number"].atomic_load()
            self.cores.leave(self.job["core"].atomic_load())
            finished = self._work(thread)
            with when(finished > 0):
                self.done.atomic("add", finished)
            reader.aim()
            deadline = minimum(self._now() + _LINGER_NANOSECONDS, retirement)
            with repeat() as leave_if:
                leave_if(~self.job["number"].atomic_load().equals(seen))
                with when(self._now() > deadline):
                    is_scheduled.atomic("xchg", 0)
                    # A job that came just now may have counted on this helper.
                    retire_if(self.job["number"].atomic_load().equals(seen))
                    retire_if(~is_scheduled.compare_and_swap(0, 1))
                reader.fetch_some()
                effect(*self.pause)

    def _work(self, thread: Value) -> Value:
        """Runs tasks until none is left, and gives their number."""
        finished, threads = Variable(0), self.job["threads"].atomic_load()
        for distance in loop(0, where(thread < threads, threads, 0)):
            slot, is_own = (self.state["runs"] + (thread + distance) % threads)["bounds"], distance.equals(0)
            with repeat() as leave_if:
                bounds = slot.atomic_load()
                first, end = bounds >> 32, bounds & 0xFFFFFFFF
                leave_if(first >= end)
                count = maximum((end - first) >> 1, 1)
                # The job is read only after the claim: it cannot end or be replaced while these tasks are open.
                with when(slot.compare_and_swap(bounds, where(is_own, bounds + (count << 32), bounds - count))):
                    with when(finished.value.equals(0)):
                        self._recruit(thread)
                    start = where(is_own, first, end - count)
                    for index in loop(start, start + count):
                        call(self.job["task"].follow(np.uint8), self.job["captured"].load(), index)
                    finished.value += count
        return finished.value

    def _recruit(self, thread: Value) -> None:
        """Each thread sees to two more, since waking one takes microseconds."""
        frame = self.job["frame"].follow(abi.CALL_FRAME)
        for helper in loop(2 * thread + 1, minimum(2 * thread + 3, self.job["threads"].load())):
            is_scheduled = self.state["is_scheduled"] + helper
            with when(is_scheduled.atomic_load().equals(0)), when(is_scheduled.compare_and_swap(0, 1)):
                task = Pointer(f"@{_HELP}", np.uint8).address
                error = abi.call_api(frame, "schedule", ctx=frame["ctx"].load(), task=task, data=helper)
                # XLA may run a program without a pool.
                with when(~error.equals(0)):
                    abi.call_api(frame, "destroy_error", error=error)
                    is_scheduled.atomic_store(0)

    def _now(self) -> Value:
        timespec = stack(np.int64, 2)
        call("clock_gettime", self.settings["clock"].load(), timespec)
        return timespec.load() * 1_000_000_000 + (timespec + 1).load()
