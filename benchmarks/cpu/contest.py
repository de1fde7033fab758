"""What a row of the benchmark is made of: a work, the systems that do it, and a target."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

type Unit = Literal["tokens/s", "texts/s", "GB/s", "s", "MB"]
type Data = Literal["text", "audio"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """`cache` keeps prepared files between runs. `text` is English prose, and `audio` English speech of under 30 s."""

    cache: Path
    text: Path
    audio: Path
    threads: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sample:
    """`output` is a little of the result, in which a system that was set up wrongly shows."""

    figures: dict[Unit, float]
    output: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class System:
    """Attributes:
    files: makes the system's files for a model, unless they are cached.
    start: takes those files and the number of threads, and gives the engine that a `Work` drives.
    """

    name: str
    model: str
    files: Callable[[str, Setting], Path] = dataclasses.field(compare=False)
    start: Callable[[Path, int], Any] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """`needs` names the files of the `Setting` that the work reads."""

    name: str
    title: str
    rounds: int = 3
    needs: tuple[Data, ...] = ()

    def measure(self, engine: Any, setting: Setting) -> Sample:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """Attributes:
    against: peers, of which the best counts, or a fixed bound in `unit`.
    must, aim: how many times better than that `ours` is to be.
    """

    work: Work
    label: str
    ours: System
    against: tuple[System, ...] | float
    unit: Unit
    must: float | None = None
    aim: float | None = None

    @property
    def name(self) -> str:
        return f"{self.work.name}/{self.label}"

    @property
    def systems(self) -> tuple[System, ...]:
        return (self.ours, *self.against) if isinstance(self.against, tuple) else (self.ours,)
