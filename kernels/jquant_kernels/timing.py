"""Times operations as a model meets them: inside one compiled program, on weights that are not in any cache."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels.samples import repeated

# Five times an H100's L2 cache.
ROTATED_BYTES = 256 << 20
_SAMPLES = 5
_SAMPLE_SECONDS = 0.01
# Calls this long scatter little, so fewer are timed.
_STEADY_SECONDS = 0.1


def seconds(function: Callable[[], Any]) -> float:
    """The median time of a call. Calls are queued back to back, so the device does not wait for the host."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    sample(1)
    first = sample(1)
    if first > _STEADY_SECONDS:
        return statistics.median([first, sample(1), sample(1)])
    return statistics.median(sample(1 + int(_SAMPLE_SECONDS / first)) for _ in range(_SAMPLES))


def copies_needed(size: int, total: int = ROTATED_BYTES) -> int:
    """How many copies of `size` bytes to rotate through. Each is unrolled into the program, which bounds them."""
    return min(-(-total // size), 4 if jax.default_backend() == "cpu" else 64)


def passes() -> int:
    """How often a timed program goes through its copies. Launching one costs as much as dozens of GPU kernels."""
    return 1 if jax.default_backend() == "cpu" else 16


def copies_of(weights: Any, total: int = ROTATED_BYTES) -> list[Any]:
    count = copies_needed(sum(leaf.nbytes for leaf in jax.tree.leaves(weights)), total)
    return [weights, *(repeated(weights, weights) for _ in range(count - 1))]


class Rotation:
    """A compiled loop that calls `function(inputs, weights)` with each of `copies` in turn."""

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        inputs: Any,
        copies: Sequence[Any],
        *,
        jit: Callable[..., Any] = jax.jit,
    ) -> None:
        once = jax.jit(function)

        def loop(inputs: Any, copies: Sequence[Any]) -> Any:
            def one_pass(_: jax.Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
                inputs = _depending_on(*state)
                # The barrier keeps XLA from merging the products, and from dequantizing ahead of the loop.
                return inputs, [once(*lax.optimization_barrier((inputs, weights))) for weights in copies]

            blank = jax.tree.map(jnp.zeros_like, [jax.eval_shape(once, inputs, copies[0])] * len(copies))
            return lax.fori_loop(0, passes(), one_pass, (inputs, blank))[1]

        self._arguments, self._calls = jax.device_put((inputs, list(copies))), passes() * len(copies)
        self._program = jit(loop).lower(*self._arguments).compile()

    def seconds(self) -> float:
        """For one call of the function."""
        return seconds(lambda: self._program(*self._arguments)) / self._calls


def _depending_on(inputs: Any, results: Any) -> Any:
    """`inputs`, such that a compiler cannot know it before `results`, and so cannot lift a call out of the loop."""
    failed = jnp.isnan(jax.tree.leaves(results)[0].ravel()[0])
    (leaf, *others), tree = jax.tree.flatten(inputs)
    first = (0,) * leaf.ndim
    # One leaf, since each costs a launch. The barrier ties the others to it.
    touched = leaf.at[first].set(jnp.where(failed, jnp.zeros((), leaf.dtype), leaf[first]))
    return jax.tree.unflatten(tree, [touched, *others])
