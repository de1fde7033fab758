"""Runs each system in a process of its own, so that no two thread pools meet, and lets them take turns."""

import functools
import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.cpu.contest import Row, Sample, Setting, System, Work

# A sample for each round.
type Samples = dict[System, list[Sample]]

# Systems that take turns are all in memory at once.
_MOST_SYSTEMS = 8
# Threads spin for a while after their work, OpenMP's for 0.2 s.
_SETTLING_SECONDS = 0.25


def run(rows: Sequence[Row], setting: Setting, rounds: int | None) -> Iterator[tuple[Row, Samples]]:
    """`rounds` replaces each work's own number. With 0, it only makes the files and compiles the programs."""
    _set_environment(setting)
    with _process() as preparer:
        files = {s: preparer.submit(s.files, s.model, setting).result() for s in _systems(rows)}
    waiting, workers = list(heats(rows)), dict[System, ProcessPoolExecutor]()
    alone = threading.Lock()

    def warm_up(work: Work, system: System) -> None:
        workers[system].submit(_start, system, files[system], setting.threads).result()
        # Threads that spin at barriers crawl when they share their cores.
        with alone:
            sample = workers[system].submit(_measure, system, files[system], work, setting).result()
        print(f"{work.name}, {system.name}: {sample.output!r}", file=sys.stderr)

    try:
        while waiting:
            heat = waiting.pop(0)
            work, systems = heat[0].work, _systems(heat)
            workers |= {system: _process() for system in systems if system not in workers}
            # Importing and loading use one core, so systems get ready side by side.
            with ThreadPoolExecutor(setting.threads) as ready:
                list(ready.map(functools.partial(warm_up, work), systems))
            samples: Samples = {system: [] for system in systems}
            for _, system in itertools.product(range(work.rounds if rounds is None else rounds), systems):
                time.sleep(_SETTLING_SECONDS)
                samples[system].append(workers[system].submit(_measure, system, files[system], work, setting).result())
            yield from ((row, samples) for row in heat)
            for system in workers.keys() - set(_systems([row for later in waiting for row in later])):
                workers.pop(system).shutdown()
    finally:
        for worker in workers.values():
            worker.shutdown()


def heats(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Runs of rows with one work, whose systems take turns."""
    heat: list[Row] = []
    for row in rows:
        if heat and (row.work != heat[0].work or len(_systems([*heat, row])) > _MOST_SYSTEMS):
            yield heat
            heat = []
        heat.append(row)
    yield heat


def _systems(rows: Sequence[Row]) -> list[System]:
    return list(dict.fromkeys(system for row in rows for system in row.systems))


def _set_environment(setting: Setting) -> None:
    """Every process that this one starts inherits it."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: setting.threads])
    for name in ("JQUANT_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(setting.threads)
    os.environ.update(
        JAX_PLATFORMS="cpu",
        JAX_COMPILATION_CACHE_DIR=str(setting.cache / "programs"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1",
    )


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@functools.cache
def _engine(system: System, files: Path, threads: int) -> Any:
    return system.start(files, threads)


def _start(system: System, files: Path, threads: int) -> None:
    _engine(system, files, threads)


def _measure(system: System, files: Path, work: Work, setting: Setting) -> Sample:
    return work.measure(_engine(system, files, setting.threads), setting)
