"""Rules that let opaque kernels run under `vmap`, `grad` and `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels.qarray import QArray

Operation = Callable[..., Any]


def batched_by_rows(operation: Operation, row_operands: int) -> Operation:
    """Gives `operation` a vmap rule.

    Its first `row_operands` operands and its result have independent rows along axis 0, so a batch of them is one
    call with more rows. A batch of any other operand runs in a loop.
    """
    wrapped = jax.custom_batching.custom_vmap(operation)

    @wrapped.def_vmap
    def rule(size: int, is_batched: list[Any], *operands: Any) -> tuple[Any, Any]:
        flags = tuple(is_batched)
        if size == 0:
            like = jax.tree.map(lambda flag, leaf: leaf.sum(0, leaf.dtype) if flag else leaf, flags, operands)
            shapes = jax.eval_shape(operation, *like)
            return _batched(jax.tree.map(lambda leaf: jnp.zeros((0, *leaf.shape), leaf.dtype), shapes))
        if any(jax.tree.leaves(flags[row_operands:])):

            def one(index: jax.Array) -> Any:
                return wrapped(*jax.tree.map(lambda flag, leaf: leaf[index] if flag else leaf, flags, operands))

            return _batched(lax.map(one, jnp.arange(size)))

        def fold(flag: bool, leaf: jax.Array) -> jax.Array:
            return lax.collapse(leaf if flag else lax.broadcast(leaf, (size,)), 0, 2)

        rows = jax.tree.map(fold, flags[:row_operands], operands[:row_operands])
        result = wrapped(*rows, *operands[row_operands:])
        return _batched(jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), result))

    return lambda *operands: wrapped(*_varying(operands, operands))


def _batched(result: Any) -> tuple[Any, Any]:
    return result, jax.tree.map(lambda _: True, result)


def differentiated_as(operation: Operation, equivalent: Operation) -> Operation:
    """Gives `operation` the gradient of its plain-XLA `equivalent`.

    Only the operands are kept for the backward pass, so weights stay packed between the passes.
    """
    wrapped = jax.custom_vjp(operation)

    def backward(operands: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
        delayed = (
            not_before(jax.tree.leaves(cotangent)[0], part) if isinstance(part, QArray) else part for part in operands
        )
        return jax.vjp(equivalent, *delayed)[1](cotangent)

    wrapped.defvjp(lambda *operands: (wrapped(*operands), operands), backward)
    # Cast outside the rule, so that JAX sums the gradient of an operand that all shards share.
    return lambda *operands: wrapped(*_varying(operands, operands))


def not_before[Tree](signal: jax.Array, weights: Tree) -> Tree:
    """Without this XLA dequantizes every layer early and holds them all. On CPU it drops an optimization barrier."""
    never = _never(lax.stop_gradient(signal))
    return jax.tree.map(lambda leaf: jnp.where(never, jnp.zeros((), leaf.dtype), leaf), weights)


@jax.custom_batching.custom_vmap
def _never(signal: jax.Array) -> jax.Array:
    """False, which a compiler cannot tell before it has `signal`."""
    first = signal.ravel()[0]
    return jnp.isnan(first) & (first > 0)


# One answer for a whole batch, or each of its members would get its own copy of the weights.
_never.def_vmap(lambda size, is_batched, signal: (_never(signal), False))


def varying_like_operands(kernel: Operation) -> Operation:
    """Inside `shard_map`, marks a kernel's result as differing between shards wherever its operands do."""
    return lambda *operands: _varying(kernel(*operands), operands)


def _varying(tree: Any, like: Any) -> Any:
    def axes(leaf: jax.Array) -> frozenset[Any]:
        return jax.typeof(leaf).manual_axis_type.varying

    def cast(leaf: jax.Array) -> jax.Array:
        missing = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in wanted - axes(leaf)]
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    wanted = frozenset().union(*map(axes, jax.tree.leaves(like)))
    return jax.tree.map(cast, tree)
