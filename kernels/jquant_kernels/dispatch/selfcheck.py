"""Runs a kernel against the reference before its first use on a GPU or TPU.

The kernel runs at the call's real shapes, on a small random sample that is repeated to fill them. So every output is
compared, yet the reference only computes the sample, and the one large allocation is a packed copy of the weight.
"""

import concurrent.futures
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jquant_kernels.backend import Kernel
from jquant_kernels.chaining import chained_jit, is_chained
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.dispatch.calls import Call
from jquant_kernels.errors import KernelWarning
from jquant_kernels.qarray import QArray
from jquant_kernels.samples import repeated

# Relative L2 error: several roundings in the dtype, or that of activations to int8.
_TOLERANCE = {"bfloat16": 1e-2, "float16": 3e-3}
_FLOAT32_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 2e-2
# One wrong output among thousands hides in the L2 error, so none may be off by more than this many tolerances.
_OUTLIER = 12
# The reference runs once, and XLA would compile and time dozens of kernels for each of its float32 products.
_UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

_passed: set[tuple[str, str]] = set()
_failed: dict[tuple[str, ...], str] = {}


class Trial:
    """Operands for a call, and the results that the reference gives for them."""

    def __init__(self, call: Call) -> None:
        self.call = call.abstract()
        self._samples = self.call.samples()
        define = jax.jit(self.call.definition, compiler_options=_UNTUNED if jax.default_backend() == "gpu" else None)
        self._expected = list(itertools.starmap(define, self._samples))
        self._result = jax.eval_shape(self.call.fallback, *self.call.operands)

    def operands(self, index: int = 0) -> tuple[Any, ...]:
        """One of the samples, at full size on the device."""
        packed = (
            get_backend(part.layout.backend).pack(sample) if _is_packed(part) else sample
            for sample, part in zip(self._samples[index], self.call.operands, strict=True)
        )
        return repeated(tuple(packed), self.call.operands)

    def fault(self, run: Callable[..., jax.Array]) -> str | None:
        """What is wrong with a jitted kernel, if anything."""
        for index, expected in enumerate(self._expected):
            try:
                actual = jax.block_until_ready(run(*self.operands(index)))
                if faults := jax.tree.leaves(jax.tree.map(self._compare, actual, expected, self._result)):
                    return faults[0]
            except Exception as error:  # Compilers and drivers raise all kinds.
                return f"fails with {summary(error)}"
        return None

    def _compare(self, actual: jax.Array, expected: jax.Array, like: jax.ShapeDtypeStruct) -> str | None:
        if (actual.shape, actual.dtype) != (like.shape, like.dtype):
            return f"gives {actual.dtype} {actual.shape} for {like.dtype} {like.shape}"
        tolerance = _TOLERANCE.get(self.call.precision(like.dtype).name, _FLOAT32_TOLERANCE)
        if self.call.may_round not in (False, "int16"):
            tolerance = _ROUNDED_TOLERANCE
        overall, worst = map(float, _errors(actual, expected))
        if overall <= tolerance and worst <= _OUTLIER * tolerance:
            return None
        return f"disagrees with the reference by {overall:.2g} overall and {worst:.2g} at worst"


def fault(call: Call, kernel: Kernel) -> str | None:
    """Why `kernel` must not serve `call`. It is tried once for each shape, and after one failure for no other."""
    formats = (str(part.format) for part in call.operands if isinstance(part, QArray))
    jit, name = (chained_jit, f"chained {kernel.name}") if is_chained() else (jax.jit, kernel.name)
    variant, case = (call.backend, type(call).__name__, name, *formats), (repr(call.abstract()), name)
    if variant in _failed or case in _passed:
        return _failed.get(variant)
    # The caller is tracing. JAX keeps traces, meshes and axes for each thread, so a new one computes for real.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        found = pool.submit(lambda: Trial(call).fault(jit(kernel.run)))
        problem = f"cannot be checked: {summary(error)}" if (error := found.exception()) else found.result()
    if problem is None:
        _passed.add(case)
    else:
        _failed[variant] = problem
        message = f"The kernel {name} for `{call.key}` {problem}. Plain XLA, which is slower, takes its place."
        warnings.warn(message, KernelWarning, stacklevel=1)
    return problem


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _is_packed(operand: Any) -> bool:
    return isinstance(operand, QArray) and operand.layout.backend != "reference"


@jax.jit
def _errors(actual: jax.Array, expected: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The root mean square of the error and its largest value, both relative to that of `expected`."""
    expected = repeated(expected, actual)
    mean = functools.partial(jnp.mean, where=~jnp.isnan(expected))
    error = jnp.where(jnp.isnan(expected), 0, jnp.abs(actual.astype(jnp.float32) - expected))
    size = jnp.maximum(jnp.sqrt(mean(expected**2)), jnp.finfo(jnp.float32).tiny)
    return jnp.sqrt(mean(error**2)) / size, error.max() / size
