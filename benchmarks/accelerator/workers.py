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
from typing import Any, TypeAlias

from jquant_kernels import KernelWarning
from jquant_kernels.dispatch.selfcheck import summary

Result: TypeAlias = dict[str, Any]

# A kernel that hangs holds up every timing until its job is stopped.
_LONGEST_JOB = 150


class Turn:
    """A job's share of the device. Jobs compile and check side by side, but each times alone, as its last step.

    Attributes:
        deadline: the `time.time()` after which a job should start nothing that it can do without.
    """

    def __init__(self, folder: Path, deadline: float) -> None:
        self.deadline = deadline
        self._device, self._queue = (folder / "device.lock").open("a"), (folder / "queue.lock").open("a")
        # Those who wait to time go first.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._device, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def quiet(self) -> Iterator[None]:
        fcntl.flock(self._device, fcntl.LOCK_UN)
        fcntl.flock(self._queue, fcntl.LOCK_SH)
        fcntl.flock(self._device, fcntl.LOCK_EX)
        yield

    def close(self) -> None:
        self._device.close()
        self._queue.close()


@dataclasses.dataclass(frozen=True)
class Job:
    """`run` must be picklable. `labels` say what it measures, and lead its result."""

    labels: dict[str, Any]
    run: Callable[[Turn], Result]


def run_jobs(jobs: Sequence[Job], *, workers: int, last_start: float, end: float, folder: Path) -> list[Result]:
    """A result for each job, whose `status` is "ok", "failed", "crashed", "timed out" or "skipped".

    Jobs start in order until the time `last_start`, and are stopped at `end`. `folder` is for lock files.
    """
    results = [job.labels | {"status": "skipped"} for job in jobs]
    waiting = collections.deque(enumerate(jobs))

    def drive() -> None:
        while waiting and time.time() < last_start:
            with _worker(folder, last_start) as connection, contextlib.suppress(IndexError):
                is_sound = True
                while is_sound and time.time() < last_start:
                    index, job = waiting.popleft()
                    result = _ask(connection, job, min(end - time.time(), _LONGEST_JOB))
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


def _ask(connection: Connection, job: Job, limit: float) -> Result:
    try:
        connection.send(job.run)
        return connection.recv() if connection.poll(max(limit, 0)) else {"status": "timed out"}
    except (EOFError, ConnectionError):
        return {"status": "crashed"}


@contextlib.contextmanager
def _worker(folder: Path, deadline: float) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, folder, deadline), daemon=True)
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


def _serve(connection: Connection, folder: Path, deadline: float) -> None:
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            connection.send(_attempt(connection.recv(), folder, deadline))


def _attempt(run: Callable[[Turn], Result], folder: Path, deadline: float) -> Result:
    with contextlib.closing(Turn(folder, deadline)) as turn, warnings.catch_warnings(record=True) as caught:
        try:
            result = {"status": "ok"} | run(turn)
        except Exception as error:  # Compilers and drivers raise all kinds.
            result = {"status": "failed", "error": summary(error)}
    return result | {"warnings": [str(each.message) for each in caught if each.category is KernelWarning]}
