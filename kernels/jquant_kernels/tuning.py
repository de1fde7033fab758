"""Measures the kernels that could serve a call, and stores the fastest in the user's table."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from jquant_kernels.backend import Kernel
from jquant_kernels.dispatch import calls, table
from jquant_kernels.dispatch.backends import get_backend, is_interpreted
from jquant_kernels.dispatch.selection import XLA, calls_of, has_kernels
from jquant_kernels.dispatch.selfcheck import Trial, summary
from jquant_kernels.errors import TuningError
from jquant_kernels.timing import Rotation, copies_of

# A rival must beat the heuristic's guess by more than timings scatter.
_MARGIN = 0.98


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """Attributes:
    key: the call's name in the table.
    seconds: of each kernel that gave right results, and of plain XLA. The heuristic's guess comes first.
    faults: what is wrong with the others.
    """

    device: str
    key: str
    seconds: dict[str, float]
    faults: dict[str, str]

    @property
    def fastest(self) -> str | None:
        first = next(iter(self.seconds), None)
        return min(self.seconds, key=lambda name: self.seconds[name] * (_MARGIN if name == first else 1), default=None)


def tunable_calls(function: Callable[..., Any], *arguments: Any) -> list[calls.Call]:
    """One call for each table entry that `function` would look up."""
    found = {call.key: call for call in calls_of(function, *arguments) if has_kernels(call)}
    # A cache write works in place, which a timing loop over fixed operands cannot show.
    return [call for call in found.values() if not isinstance(call, calls.Append)]


def measure(
    call: calls.Call,
    *,
    deadline: float = math.inf,
    quiet: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Measurement:
    """Checks and times each candidate, and plain XLA.

    Args:
        deadline: the `time.time()` after which only the heuristic's guess and XLA are still tried.
        quiet: entered around the timings, once everything is compiled.
    """
    if call.backend != jax.default_backend() and not is_interpreted():
        raise TuningError(
            f"The {call.backend} kernels cannot be timed here, where JAX runs on {jax.default_backend()}."
        )
    first, *others = call.candidates(get_backend(call.backend))
    trial = Trial(call)
    inputs = list(trial.operands())
    copies = copies_of(inputs.pop(call.resident))
    rotations, faults = {}, {}
    for index, kernel in enumerate([first, Kernel(XLA, call.fallback), *others]):
        if index > 1 and time.time() > deadline:
            break
        run = jax.jit(kernel.run)
        try:
            if kernel.name != XLA and (fault := trial.fault(run)):
                faults[kernel.name] = fault
            else:
                rotations[kernel.name] = Rotation(_taking_weights_last(run, call.resident), inputs, copies)
        except Exception as error:  # Compilers and drivers raise all kinds.
            faults[kernel.name] = f"fails with {summary(error)}"
    with quiet():
        seconds = {name: rotation.seconds() for name, rotation in rotations.items()}
    return Measurement(device=table.device_name(), key=call.key, seconds=seconds, faults=faults)


def store(measurements: Iterable[Measurement]) -> Path:
    """Makes the fastest kernels the ones that are picked from now on, and gives the table's path."""
    by_device: dict[str, dict[str, str]] = {}
    for measurement in measurements:
        if measurement.fastest is not None:
            by_device.setdefault(measurement.device, {})[measurement.key] = measurement.fastest
    for device, kernels in by_device.items():
        table.store(device, kernels)
    return table.user_path()


def _taking_weights_last(run: Callable[..., jax.Array], place: int) -> Callable[[list[Any], Any], jax.Array]:
    return lambda inputs, weights: run(*inputs[:place], weights, *inputs[place:])
