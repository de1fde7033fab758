"""Says which kernel a weight gets, and checks it ahead of its first use."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels.backend import Declined
from jquant_kernels.dispatch import selection
from jquant_kernels.dispatch.backends import get_backend, is_on_hardware, resolve_backend
from jquant_kernels.dispatch.calls import Call
from jquant_kernels.dispatch.dense import float_matmul, lookup, matmul
from jquant_kernels.dispatch.experts import expert_matmul
from jquant_kernels.dispatch.operands import Activations
from jquant_kernels.errors import OperandError
from jquant_kernels.qarray import PORTABLE, QArray
from jquant_kernels.samples import abstract

type Operation = Literal["matmul", "lookup"]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """`kernel` spells out the variant and its tiles, or is "xla"."""

    kernel: str
    reason: str


def explain(
    weight: QArray | jax.Array,
    rows: int = 1,
    dtype: DTypeLike = jnp.float32,
    activations: Activations = "auto",
    *,
    backend: str | None = None,
    operation: Operation = "matmul",
    bias: jax.Array | None = None,
    transposed: bool = True,
) -> Explanation:
    """The kernel that serves `rows` rows of `dtype` with this matrix or stack of experts, and why.

    On a real GPU or TPU this runs the kernel's self-check, if that has not run yet.

    Args:
        backend: the one that `weight` was meant for, which a float or portable array cannot tell.
        transposed: whether a float matrix is `[N, K]`, like a `QArray`, rather than `[K, N]`.
    """
    if rows < 1 or operation not in ("matmul", "lookup"):
        raise OperandError(f"Expected at least one row and 'matmul' or 'lookup', not {rows} and {operation!r}.")
    name = resolve_backend(backend or "auto")
    if not isinstance(weight, QArray):
        if operation == "lookup" or weight.ndim == 3:
            return Explanation(selection.XLA, "XLA reads float tables and float experts well")
    elif weight.layout == PORTABLE and backend is not None:
        try:
            jax.eval_shape(get_backend(name).pack, weight)
        except Declined as declined:
            return Explanation(selection.XLA, str(declined))
        return Explanation(selection.XLA, f"the weight is not packed for {name}")
    leaves, tree = jax.tree.flatten(abstract((weight, bias)))
    call = _call(tree, tuple(leaves), rows, jnp.dtype(dtype), activations, name, operation, transposed)
    choice = selection.choose(call)
    return Explanation(choice.kernel.name, choice.reason)


def verify(
    weight: QArray | jax.Array,
    dtype: DTypeLike,
    activations: Activations = "auto",
    *,
    operation: Operation = "matmul",
    bias: jax.Array | None = None,
) -> None:
    """Runs the self-check of a layer's decode kernel now. Equal layers share it. Only GPUs and TPUs need it."""
    if isinstance(weight, QArray) and is_on_hardware(weight.layout.backend):
        explain(weight, 1, dtype, activations, operation=operation, bias=bias)


@functools.lru_cache(maxsize=256)
def _call(
    tree: Any,
    leaves: tuple[Any, ...],
    rows: int,
    dtype: np.dtype,
    activations: Activations,
    backend: str,
    operation: Operation,
    transposed: bool,
) -> Call:
    def layer(weight: Any, bias: jax.Array | None) -> jax.Array:
        ids = jnp.zeros(rows, jnp.int32)
        if not isinstance(weight, QArray):
            x = jnp.zeros((rows, weight.shape[-1 if transposed else 0]), dtype)
            return float_matmul(x, weight, transposed=transposed, backend=backend)
        if operation == "lookup":
            return lookup(weight, ids, dtype)
        x = jnp.zeros((rows, weight.shape[-1]), dtype)
        if weight.ndim == 3:
            return expert_matmul(x, weight, ids, activations=activations)
        return matmul(x, weight, bias, activations=activations)

    (call,) = selection.calls_of(layer, *jax.tree.unflatten(tree, leaves))
    return call
