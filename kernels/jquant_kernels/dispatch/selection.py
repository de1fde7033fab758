"""Chooses between a backend's kernels and plain XLA."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jquant_kernels.backend import Backend, Declined, Kernel
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.qarray import BackendName

XLA = "xla"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """One operation on given operands.

    Attributes:
        candidates: asks the backend for its kernels.
        fallback: the same operation in plain XLA. It takes `operands`, as the kernels do.
    """

    operation: str
    backend: BackendName
    operands: tuple[Any, ...]
    candidates: Callable[[Backend], Sequence[Kernel]]
    fallback: Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: Kernel
    reason: str


def choose(call: Call) -> Choice:
    try:
        return Choice(call.candidates(get_backend(call.backend))[0], "heuristic")
    except Declined as declined:
        return Choice(Kernel(XLA, call.fallback), str(declined))


def run(call: Call) -> jax.Array:
    kernel = choose(call).kernel
    if kernel.name == XLA:
        return kernel.run(*call.operands)
    backend = get_backend(call.backend)
    if backend.interpret or _is_only_platform(backend.platform):
        return kernel.run(*call.operands)
    # The program may be lowered for another platform than the weights were packed for.
    return lax.platform_dependent(*call.operands, default=call.fallback, **{backend.platform: kernel.run})


@functools.cache
def _is_only_platform(platform: str) -> bool:
    return platform == "cpu" == jax.default_backend()
