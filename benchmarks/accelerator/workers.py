"""Runs jobs in worker processes: compiling is most of the work, and a bad kernel can take its process with it."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import fcntl
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jquant_kernels import KernelWarning
from jquant_kernels.dispatch.selfcheck import summary

type Result = dict[str, Any]

# What a worker tells its driver, ahead of a job's result.
_WAITING, _WORKING = "waiting", "working"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Jobs start until the `time.time()` `last_start`, and are stopped at `end`.

    Attributes:
        patience: the seconds that a job may work at a stretch. One that hangs holds up every timing for so long.
    """

    last_start: float
    end: float
    patience: float


class Turn:
    """A job's share of the device. Jobs compile and check side by side, but each times alone, as its last step.

    Attributes:
        deadline: the `time.time()` after which a job should start nothing that it can do without.
    """

    def __init__(self, folder: Path, limits: Limits, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._device, self._queue = (folder / "device.lock").open("a"), (folder / "queue.lock").open("a")
        # Those who wait to time go first.
        self._wait(queue=fcntl.LOCK_EX, device=fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        self.deadline = min(limits.last_start, time.time() + 0.7 * limits.patience)

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        fcntl.flock(self._device, fcntl.LOCK_UN)
        self._wait(queue=fcntl.LOCK_SH, device=fcntl.LOCK_EX)
        yield

    def _wait(self, *, queue: int, device: int) -> None:
        self._tell(_WAITING)
        fcntl.flock(self._queue, queue)
        fcntl.flock(self._device, device)
        self._tell(_WORKING)

    def close(self) -> None:
        self._device.close()
        self._queue.close()


@dataclasses.dataclass(frozen=True)
class Job:
    """`run` must be picklable. `labels` say what it measures, and lead its result."""

    labels: dict[str, Any]
    run: Callable[[Turn], Result]


def run_jobs(jobs: Sequence[Job], *, workers: int, limits: Limits, folder: Path) -> list[Result]:
    """Each job's result. Its `status` is "ok", "failed", "crashed", "timed out" or, for lack of time, "skipped".

    Jobs start in order. `folder` is for lock files.
    """
    results = [job.labels | {"status": "skipped"} for job in jobs]
    waiting = collections.deque(enumerate(jobs))

    def drive() -> None:
        while waiting and time.time() < limits.last_start:
            with _worker(folder, limits) as connection, contextlib.suppress(IndexError):
                is_sound = True
                while is_sound and time.time() < limits.last_start:
                    index, job = waiting.popleft()
                    result = _ask(connection, job, limits)
                    results[index] = job.labels | result
                    print(*job.labels.values(), "-", result["status"], result.get("error", ""), file=sys.stderr)
                    # A faulty kernel may have left the device unusable to its process.
                    is_sound = result["status"] == "ok" and not result.get("faults") and not result["warnings"]

    with concurrent.futures.ThreadPoolExecutor(workers) as threads:
        try:
            for driver in [threads.submit(drive) for _ in range(min(workers, len(jobs)))]:
                driver.result()
        finally:
            waiting.clear()
    return results


def _ask(connection: Connection, job: Job, limits: Limits) -> Result:
    try:
        connection.send(job.run)
        message: str | Result = _WAITING
        while isinstance(message, str):
            left = max(limits.end - time.time(), 0)
            if not connection.poll(left if message == _WAITING else min(left, limits.patience)):
                return {"status": "timed out" if message == _WORKING and left > limits.patience else "skipped"}
            message = connection.recv()
        return message
    except (EOFError, ConnectionError):
        return {"status": "crashed"}


@contextlib.contextmanager
def _worker(folder: Path, limits: Limits) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, folder, limits), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        # An idle worker ends by itself, and so hands a TPU back in good order.
        ours.close()
        process.join(3)
        process.kill()
        process.join()


def _serve(connection: Connection, folder: Path, limits: Limits) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            run = connection.recv()
            connection.send(_attempt(run, Turn(folder, limits, connection.send)))


def _attempt(run: Callable[[Turn], Result], turn: Turn) -> Result:
    with contextlib.closing(turn), warnings.catch_warnings(record=True) as caught:
        try:
            result = {"status": "ok"} | run(turn)
        except Exception as error:  # Compilers and drivers raise all kinds.
            result = {"status": "failed", "error": summary(error)}
    return result | {"warnings": [str(each.message) for each in caught if each.category is KernelWarning]}
