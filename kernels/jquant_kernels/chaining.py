"""Programs in which a GPU kernel lets the next ones start early, so that they fetch weights while it runs.

XLA's own kernels would start early too, and the assembler may move their loads ahead of their wait for the results. So
kernels give that signal only in a program whose compiler has been told to launch its own in order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import find_top_trace

_CHAINED = jax.make_user_context(False)

with jax.core.eval_context():
    _EAGER = find_top_trace(())


def chained_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit(function, **options)` for a whole decode step or loop. Within another trace it is only that."""
    return _Chained(function, options)


def is_chained() -> bool:
    return _CHAINED.value


def is_eager() -> bool:
    """Whether a jitted function that is called now is a program of its own."""
    return find_top_trace(()) is _EAGER and not jax.config.values["jax_disable_jit"]


class _Chained:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        @functools.wraps(function)
        def traced(*arguments: Any, **keywords: Any) -> Any:
            with _CHAINED(True):
                return function(*arguments, **keywords)

        settings = (options.get("compiler_options") or {}) | {"xla_gpu_enable_pdl": False}
        own: dict[str, Any] = options | {"compiler_options": settings}
        self._outermost = jax.jit(traced, **own)
        self._nested = jax.jit(function, **options)
        self.lower, self.trace = self._outermost.lower, self._outermost.trace

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return (self._outermost if is_eager() else self._nested)(*arguments, **keywords)
