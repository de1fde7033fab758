"""GPTQ in activation order with static groups, aimed at the float model's outputs and not at the float weights."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.quantization.calibration.moments import Moments, product
from jquant.quantization.grids import reciprocal, snap
from jquant.quantization.recipes import Recipe
from jquant.quantization.rounding import quantize_array
from jquant_kernels import QArray
from jquant_kernels.bits import pack_bits, pad_to_multiple

# Columns that are rounded one by one; their errors reach all later columns in one matmul.
_BLOCK = 32
_WEIGHTS_AT_ONCE = 1 << 22


def gptq(weight: np.ndarray, moments: Moments, recipe: Recipe, damping: float, name: str) -> QArray:
    """`weight` is `[N, K]`, or `[experts, N, K]`."""
    assert moments.gram is not None
    is_stack = weight.ndim == 3
    grams, counts = (moments.gram, moments.count) if is_stack else (moments.gram[None], moments.count[None])
    factors = [_factorize(gram, count, damping) for gram, count in zip(grams, counts, strict=True)]
    if moments.drift is not None:
        weight = np.asarray(_corrected(weight, moments.drift, moments.residual_drift, *factors[0]))
    # After feedback, an error costs only what later columns cannot make up for.
    costs = np.mean([np.square(jnp.diag(root))[np.argsort(np.asarray(order))] for order, root in factors], axis=0)
    plain = quantize_array(weight, recipe, name=name, importance=costs)
    if not is_stack:
        return dataclasses.replace(plain, codes=_codes(weight, plain, recipe, *factors[0]))
    codes = [_codes(weight[index], plain.expert(index), recipe, *pair) for index, pair in enumerate(factors)]
    return dataclasses.replace(plain, codes=np.stack(codes))


@jax.jit
def _factorize(gram: jax.Array, count: jax.Array, damping: float) -> tuple[jax.Array, jax.Array]:
    """The inputs from largest to smallest, and an upper triangle `R` with `R @ R.T` their damped Gram matrix."""
    squares = jnp.diag(gram)
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(squares > 0, squares, jnp.nan)), nan=1)
    # The fewer rows there are for each input, the more of the correlations are chance.
    share = damping + 0.5 * len(gram) / jnp.maximum(count, 1)
    order = jnp.argsort(-squares)
    damped = (gram + jnp.diag(share * squares + damping * typical))[order][:, order]
    return order, jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]


@jax.jit
def _corrected(
    weight: jax.Array, drift: jax.Array, residual_drift: jax.Array | None, order: jax.Array, root: jax.Array
) -> jax.Array:
    """The weights that best give the float model's outputs from the quantized model's inputs.

    Much of a plain regression would fit chance, and that adds up over the layers. So in each uncorrelated direction of
    the inputs, the change shrinks by the share that the two halves of the data disagree on.
    """
    weight = weight.astype(jnp.float32)
    pulls = product(weight, drift) if residual_drift is None else product(weight, drift) + residual_drift
    first, second = (jax.scipy.linalg.solve_triangular(root, pull.T[order]) for pull in pulls)
    chance = jnp.square(first - second).sum(1) * reciprocal(jnp.square(first + second).sum(1))
    change = (first + second) * jnp.maximum(1 - chance, 0)[:, None]
    return weight + jax.scipy.linalg.solve_triangular(root, change, trans="T")[jnp.argsort(order)].T


def _codes(weight: np.ndarray, plain: QArray, recipe: Recipe, order: jax.Array, root: jax.Array) -> np.ndarray:
    """New packed codes for the scales and zeros of `plain`."""
    (rows, columns), format = weight.shape, plain.format
    groups = [np.arange(rows), np.arange(columns)]
    axis = int(format.group_axis == "input")
    groups[axis] //= format.group_size or weight.shape[axis]
    step, pieces = max(1, _WEIGHTS_AT_ONCE // columns), []
    for start in range(0, rows, step):
        chosen = slice(start, start + step)
        scale, zero = (None if leaf is None else leaf[groups[0][chosen]] for leaf in (plain.scale, plain.zero))
        codes = _sweep(weight[chosen], scale, zero, groups[1], order, root, recipe)
        pieces.append(pack_bits(np.asarray(codes), format.bits))
    return np.concatenate(pieces)


@functools.partial(jax.jit, static_argnums=6)
def _sweep(
    weight: jax.Array,
    scale: jax.Array,
    zero: jax.Array | None,
    groups: jax.Array,
    order: jax.Array,
    root: jax.Array,
    recipe: Recipe,
) -> jax.Array:
    """Rounds each column after adding the errors of those before it, as far as it can stand in for their inputs."""

    def blocks(array: jax.Array) -> jax.Array:
        return pad_to_multiple(array.astype(jnp.float32), _BLOCK, axis=0).reshape(-1, _BLOCK, array.shape[1])

    columns = blocks(weight.T[order])
    scales, zeros = jax.tree.map(lambda leaf: blocks(leaf.T[groups[order]]), (scale, zero))
    feedback = blocks(pad_to_multiple(jnp.triu(root / jnp.diag(root), 1).T, _BLOCK))

    def round_block(errors: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, exact, scales, zeros, feedback = block
        within = lax.dynamic_slice_in_dim(feedback, start, _BLOCK, axis=1)

        def round_column(targets: jax.Array, column: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            index, exact, scale, zero, passed_on = column
            codes, rounded = snap(targets[index], scale, zero, recipe)
            error = exact - rounded
            return targets + passed_on[:, None] * error, (codes, error)

        targets: jax.Array = exact + product(feedback, errors)
        codes, new = lax.scan(round_column, targets, (jnp.arange(_BLOCK), exact, scales, zeros, within.T))[1]
        return lax.dynamic_update_slice_in_dim(errors, new, start, axis=0), codes

    starts = jnp.arange(len(columns)) * _BLOCK
    _, codes = lax.scan(
        round_block, jnp.zeros_like(lax.collapse(columns, 0, 2)), (starts, columns, scales, zeros, feedback)
    )
    return lax.collapse(codes, 0, 2)[jnp.argsort(order)].T
