"""Chooses between a backend's kernels and plain XLA."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jquant_kernels.backend import Backend, Declined, Kernel
from jquant_kernels.dispatch import selfcheck, table
from jquant_kernels.dispatch.backends import get_backend, is_on_hardware
from jquant_kernels.dispatch.calls import Call
from jquant_kernels.dispatch.transforms import varying_like_operands

XLA = "xla"
_ROWS_IN_NAME = re.compile(r"\bm\d+")


class _Recording:
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}


# A part of every jit cache's key, so each new recording traces afresh.
_RECORDING = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: Kernel
    reason: str


def choose(call: Call) -> Choice:
    """The table's kernel, else the backend's best guess; plain XLA if there is none or it fails its check."""
    xla = Kernel(XLA, call.fallback)
    try:
        candidates = call.candidates(get_backend(call.backend))
    except Declined as declined:
        return Choice(xla, str(declined))
    choice = Choice(candidates[0], "heuristic")
    if entry := table.find(call.key):
        name, path = entry
        if kernel := _named(name, [*candidates, xla]):
            choice = Choice(kernel, f"measured fastest, says {path}")
        else:
            choice = Choice(candidates[0], f"heuristic, since {path} names {name}, which is not on offer")
    if choice.kernel is xla or not is_on_hardware(call.backend):
        return choice
    if fault := selfcheck.fault(call, choice.kernel):
        return Choice(xla, f"{choice.kernel.name} {fault}")
    return Choice(choice.kernel, f"{choice.reason}; checked on this device")


def has_kernels(call: Call) -> bool:
    try:
        return bool(call.candidates(get_backend(call.backend)))
    except Declined:
        return False


def run(call: Call) -> jax.Array:
    if record(call) or (kernel := choose(call).kernel).name == XLA:
        return call.fallback(*call.operands)
    return launch(get_backend(call.backend), kernel, call.fallback, *call.operands)


def launch(backend: Backend, kernel: Kernel, fallback: Callable[..., Any], *operands: Any) -> Any:
    own = varying_like_operands(kernel.run)
    if backend.interpret or _is_only_platform(backend.platform):
        return own(*operands)
    # The program may be lowered for another platform than the weights were packed for.
    return lax.platform_dependent(*operands, default=fallback, **{backend.platform: own})


def is_recording() -> bool:
    return _RECORDING.value is not None


def record(call: Call) -> bool:
    """Notes the call and says so, if `calls_of` is tracing."""
    if is_recording():
        call = call.abstract()
        _RECORDING.value.calls[repr(call)] = call
    return is_recording()


def calls_of(function: Callable[..., Any], *arguments: Any) -> list[Call]:
    """The distinct operations that `function` asks for. Nothing is run, chosen or checked."""
    recording = _Recording()
    with _RECORDING(recording):
        jax.eval_shape(function, *arguments)
    return list(recording.calls.values())


def _named(name: str, kernels: Sequence[Kernel]) -> Kernel | None:
    """An entry covers a bucket of row counts, so the height of its tiles, `m<rows>`, may differ from this call's."""
    alike = [kernel for kernel in kernels if _ROWS_IN_NAME.sub("", kernel.name) == _ROWS_IN_NAME.sub("", name)]
    return min(alike, key=lambda kernel: kernel.name != name, default=None)


@functools.cache
def _is_only_platform(platform: str) -> bool:
    return platform == "cpu" == jax.default_backend()
