"""Programs in which a GPU kernel lets the next ones start early, so that they fetch weights while it runs.

XLA's own kernels would start early too, and the assembler may move their loads ahead of their wait for the results. So
kernels give that signal only in a program whose compiler has been told to launch its own in order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

_CHAINED = jax.make_user_context(False)


def chained_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` for a whole decode step or loop. It must be the outermost one."""

    @functools.wraps(function)
    def traced(*arguments: Any, **keywords: Any) -> Any:
        with _CHAINED(True):
            return function(*arguments, **keywords)

    settings = (options.pop("compiler_options", None) or {}) | {"xla_gpu_enable_pdl": False}
    return jax.jit(traced, compiler_options=settings, **options)


def is_chained() -> bool:
    return _CHAINED.value
