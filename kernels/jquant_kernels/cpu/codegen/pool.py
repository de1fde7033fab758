"""The threads that kernels share, themselves generated code.

A job is a number of tasks. Each thread gets a run of neighbouring ones, so that it reads one stream of memory, and
claims half of what is left at a time from the front; a thread that runs out claims others' from the back. The caller is
one of the threads and can finish the job alone, so it only ever waits for tasks that were claimed. One job uses the
pool at a time, and a caller that finds it busy works alone.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable

import numpy as np

from jquant_kernels.cpu.codegen import jit
from jquant_kernels.cpu.codegen.flow import call, closure, finish, function, loop, repeat, when
from jquant_kernels.cpu.codegen.isa import InstructionSet, Portable
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable, stack, static
from jquant_kernels.cpu.codegen.values import Value, constant, effect, intrinsic, maximum, minimum, where
from jquant_kernels.errors import OperandError

RUN, RESET, _WORKER = "jquant_pool_run", "jquant_pool_reset", "jquant_pool_worker"
MOST_THREADS = 256
# Longer than the gaps between the kernels of a decode step, since waking a thread costs more than most of them.
_SPIN_NANOSECONDS = 300_000
_SPINS_PER_YIELD = 64


def _alone_in_line(*names: str) -> np.dtype:
    return np.dtype({"names": names, "formats": [np.int64] * len(names), "itemsize": 128})


# `bounds` holds the first task that is left in its high half and the end in its low half.
_RUN_OF_TASKS = _alone_in_line("bounds")
_STATE = np.dtype(
    [
        ("settings", _alone_in_line("threads", "clock", "started")),
        ("caller", _alone_in_line("busy")),
        ("job", _alone_in_line("number", "threads", "task", "captured", "float_mode", "has_sleepers")),
        ("progress", _alone_in_line("done")),
        ("mutex", np.uint8, 128),
        ("wakeup", np.uint8, 128),
        ("runs", _RUN_OF_TASKS, MOST_THREADS),
    ]
)


def parallel(count: Value) -> Callable[[Callable[[Value], None]], None]:
    """In a kernel, runs the decorated function for each index below `count` and waits for them all."""

    def run(body: Callable[[Value], None]) -> None:
        call(RUN, *closure(body), count)

    return run


def thread_count() -> int:
    """`JQUANT_NUM_THREADS`, or else the number of processors that this process may run on."""
    setting = os.environ.get("JQUANT_NUM_THREADS")
    if not setting:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(allowed or 1, MOST_THREADS)
    if not setting.isdecimal() or not 1 <= int(setting) <= MOST_THREADS:
        raise OperandError(f"JQUANT_NUM_THREADS is {setting!r}; use a whole number from 1 to {MOST_THREADS}.")
    return int(setting)


@functools.cache
def symbols() -> dict[str, int]:
    """Loads the pool, and gives what kernels are linked against. Threads start with the first job."""
    threads, isa = thread_count(), Portable()
    addresses = jit.link(jit.cached_object(source(isa), isa), (RUN, RESET), {})
    reset = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(addresses[RESET])
    reset(threads, time.CLOCK_MONOTONIC)
    # A forked child has none of the threads, and may have inherited a held lock.
    os.register_at_fork(after_in_child=lambda: reset(threads, time.CLOCK_MONOTONIC))
    return {RUN: addresses[RUN]}


def source(isa: InstructionSet) -> str:
    module = Module()
    with function(module, RESET, 2) as (threads, clock):
        _Pool(isa).reset(threads, clock)
    with function(module, _WORKER, 1) as (thread,):
        _Pool(isa).serve(thread)
    with function(module, RUN, 3) as (task, captured, count):
        _Pool(isa).run(task, captured, count)
    return str(module)


class _Pool:
    def __init__(self, isa: InstructionSet) -> None:
        self.is_x86 = isa.architecture == "x86_64"
        self.state = static("state", _STATE)
        self.settings, self.job, self.done = self.state["settings"], self.state["job"], self.state["progress"]["done"]
        self.mutex, self.wakeup = self.state["mutex"], self.state["wakeup"]
        self.threads = self.settings["threads"].load()

    def reset(self, threads: Value, clock: Value) -> None:
        self.state.clear(1)
        self.settings["threads"].store(threads)
        self.settings["clock"].store(clock)
        call("pthread_mutex_init", self.mutex, 0)
        call("pthread_cond_init", self.wakeup, 0)

    def run(self, task: Value, captured: Value, count: Value) -> None:
        busy = self.state["caller"]["busy"]
        with when((count > 1) & (count < 1 << 31) & (self.threads > 1)), when(busy.compare_and_swap(0, 1)):
            self._start_threads()
            self._publish(task, captured, count)
            others = count - self._work(constant(0), is_worker=False)
            with repeat() as leave_if:
                self._spin(lambda: leave_if(self.done.atomic_load().equals(others)))
            busy.atomic_store(0)
            finish()
        for index in loop(0, count):
            call(Pointer.at(task, np.uint8), captured, index)

    def serve(self, thread: Value) -> None:
        with repeat():
            seen = self.job["number"].atomic_load()
            finished = self._work(thread, is_worker=True)
            with when(finished > 0):
                self.done.atomic("add", finished)
            self._await_job(seen)

    def _start_threads(self) -> None:
        with when(self.settings["started"].load().equals(0)):
            self.settings["started"].store(1)
            # If the system refuses a thread, the others take its tasks.
            for thread in loop(1, self.threads):
                call("pthread_create", stack(np.int64), 0, Pointer(f"@{_WORKER}", np.uint8), thread)

    def _publish(self, task: Value, captured: Value, count: Value) -> None:
        self.done.atomic_store(0)
        self.job["task"].store(task)
        self.job["captured"].store(captured)
        self.job["float_mode"].store(self._float_mode())
        threads = minimum(count, self.threads)
        self.job["threads"].atomic_store(threads)
        for thread in loop(0, threads):
            first, end = count * thread // threads, count * (thread + 1) // threads
            (self.state["runs"] + thread)["bounds"].atomic_store(first << 32 | end)
        self.job["number"].atomic("add", 1)
        with when(self.job["has_sleepers"].atomic_load() > 0):
            call("pthread_mutex_lock", self.mutex)
            self.job["has_sleepers"].atomic_store(0)
            call("pthread_mutex_unlock", self.mutex)
            call("pthread_cond_broadcast", self.wakeup)

    def _work(self, thread: Value, *, is_worker: bool) -> Value:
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
                    if is_worker:
                        with when(finished.value.equals(0)):
                            self._set_float_mode(self.job["float_mode"].load())
                    start = where(is_own, first, end - count)
                    for index in loop(start, start + count):
                        call(self.job["task"].follow(np.uint8), self.job["captured"].load(), index)
                    finished.value += count
        return finished.value

    def _await_job(self, seen: Value) -> None:
        def has_job() -> Value:
            return ~self.job["number"].atomic_load().equals(seen)

        deadline = self._now() + _SPIN_NANOSECONDS
        with repeat() as leave_if:
            self._spin(lambda: leave_if(has_job()))
            with when(self._now() > deadline):
                call("pthread_mutex_lock", self.mutex)
                self.job["has_sleepers"].atomic("xchg", 1)
                with when(~has_job()):
                    call("pthread_cond_wait", self.wakeup, self.mutex)
                call("pthread_mutex_unlock", self.mutex)

    def _spin(self, check: Callable[[], None]) -> None:
        """Polls for a moment, then offers the core to any other thread, such as XLA's."""
        for _ in loop(0, _SPINS_PER_YIELD):
            check()
            effect(*(("x86.sse2.pause",) if self.is_x86 else ("aarch64.isb", "i32 15")))
        call("sched_yield")

    def _now(self) -> Value:
        timespec = stack(np.int64, 2)
        call("clock_gettime", self.settings["clock"].load(), timespec)
        return timespec.load() * 1_000_000_000 + (timespec + 1).load()

    # XLA flushes subnormals to zero on its threads. Workers follow the caller, or results would depend on who ran what.
    def _float_mode(self) -> Value:
        if not self.is_x86:
            return intrinsic("aarch64.get.fpcr", constant(0))
        register = stack(np.uint32)
        effect("x86.sse.stmxcsr", register)
        return register.load().astype(np.int64)

    def _set_float_mode(self, mode: Value) -> None:
        if not self.is_x86:
            return effect("aarch64.set.fpcr", mode)
        register = stack(np.uint32)
        register.store(mode.astype(np.uint32))
        return effect("x86.sse.ldmxcsr", register)
