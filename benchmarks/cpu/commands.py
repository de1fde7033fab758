"""Commands as a shell runs them: a fresh process each time, with warm disk caches."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from benchmarks.cpu.contest import Sample, Setting, Work
from benchmarks.cpu.decoding import COUNTING
from benchmarks.cpu.texts import mixed_texts

JQUANT = (sys.executable, "-m", "jquant")
CTRANSLATE2_CONVERTER = (str(Path(sysconfig.get_path("scripts")) / "ct2-transformers-converter"),)
_TEXTS = 256
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Command(Work):
    """The engine is a list of arguments, in which {out}, {texts} and {audio} stand for paths."""

    until: Literal["output", "exit"] = "exit"

    def measure(self, engine: list[str], setting: Setting) -> Sample:
        with tempfile.TemporaryDirectory(dir=setting.cache) as scratch, tempfile.TemporaryFile() as errors:
            texts = Path(scratch) / "texts.txt"
            if "{texts}" in engine:
                texts.write_text("\n".join(mixed_texts(setting.text, _TEXTS)), encoding="utf-8")
            paths = {"{out}": Path(scratch) / "out", "{texts}": texts, "{audio}": setting.audio}
            arguments = [paths.get(argument, argument) for argument in engine]
            start = time.perf_counter()
            with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=errors, env=_environment()) as process:
                assert process.stdout is not None
                output, first = process.stdout.read(1), time.perf_counter()
                output += process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
                seconds = (first if self.until == "output" else time.perf_counter()) - start
            if status:
                errors.seek(0)
                raise RuntimeError(f"{' '.join(engine)} failed: {errors.read().decode()}")
        megabytes = usage.ru_maxrss * _MAXRSS_BYTES / 1e6
        return Sample(figures={"s": seconds, "MB": megabytes}, output=output.decode()[:60])


def _environment() -> dict[str, str]:
    """A command keeps its compiled programs and its bytecode, as it does for any user."""
    kept = {name: value for name, value in os.environ.items() if not (name.startswith("JAX_") and "CACHE" in name)}
    return kept | {"PYTHONDONTWRITEBYTECODE": ""}


def command(*arguments: str) -> Callable[[Path, int], list[str]]:
    """A system's `start`. {model} stands for its files."""
    return functools.partial(_with_model, arguments)


def _with_model(arguments: tuple[str, ...], folder: Path, threads: int) -> list[str]:
    return [str(folder) if argument == "{model}" else argument for argument in arguments]


def generate_arguments(count: int) -> tuple[str, ...]:
    limits = ("--min-new-tokens", str(count), "--max-new-tokens", str(count))
    return *JQUANT, "generate", "{model}", COUNTING[:17], "--no-chat", *limits


def jquant_command_decoder(count: int, folder: Path, threads: int) -> Callable[[], Sample]:
    """The speed that the command itself reports, which is also from the first tokens to the last."""

    def measure() -> Sample:
        arguments = _with_model((*generate_arguments(count), "--json"), folder, threads)
        result = json.loads(subprocess.run(arguments, capture_output=True, check=True, env=_environment()).stdout)
        return Sample(figures={"tokens/s": result["tokens_per_second"]}, output=result["text"][:16])

    return measure
