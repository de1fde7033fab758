"""Runs one engine in a process of its own, so that no two thread pools meet."""

import dataclasses
import functools
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.cpu.engines import ENGINES, Engine


@dataclasses.dataclass(frozen=True)
class Setup:
    engine: str
    folder: Path
    scratch: Path
    threads: int


@dataclasses.dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    tokens: list[int]


@functools.cache
def _engine(setup: Setup) -> Engine:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: setup.threads])
    return ENGINES[setup.engine](setup.folder, setup.scratch, setup.threads)


def measure(setup: Setup, prompts: np.ndarray, count: int) -> Measurement:
    """With a `count` of 1, prompt tokens a second. Otherwise new tokens a second, from the first to the last."""
    engine = _engine(setup)
    tokens: list[int] = []
    marks: list[tuple[int, float]] = []

    def report(new: list[int]) -> None:
        tokens.extend(new)
        marks.append((len(tokens), time.perf_counter()))

    start = time.perf_counter()
    engine(prompts, count, report)
    if len(tokens) != count:
        raise RuntimeError(f"{setup.engine} gave {len(tokens)} tokens instead of {count}")
    (first_count, first_time), (_, last_time) = marks[0], marks[-1]
    if count == 1:
        return Measurement(prompts.size / (last_time - start), tokens)
    return Measurement(len(prompts) * (count - first_count) / (last_time - first_time), tokens)
