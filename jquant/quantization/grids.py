"""Rounds groups of weights to a recipe's grid. Each column of `groups` `[group_size, count]` is one group."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.quantization.schemes import Recipe
from jquant_kernels import QFormat

# Where a group's largest weight may land, as a share of the grid's lowest level. Negative shares use the other end.
_LANDINGS = (1.0, 0.94, 1.06, -0.9, -0.84, -0.79)


@functools.partial(jax.jit, static_argnums=(1, 2))
def round_groups(
    rows: jax.Array, recipe: Recipe, scale_dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array]:
    """Codes, scales and zeros for `rows` `[count, group_size]`, and the largest scale before its rounding."""
    # With a group in each column, sums over a group are plain vector additions.
    groups = lax.optimization_barrier(rows.astype(jnp.float32).T)
    format, zero = recipe.format, None
    if format.zero is not None:
        low, high = jnp.minimum(groups.min(0), 0), jnp.maximum(groups.max(0), 0)
        if format.zero == "shift":
            low, high = groups.min(0), groups.max(0)
        exact = (high - low) / (2**format.bits - 1)
    elif format.kind in ("int", "table"):
        exact = _searched_scale(groups, recipe)
    else:
        exact = jnp.abs(groups).max(0) / float(jnp.finfo(jnp.dtype(format.kind)).max)
    scale = exact.astype(scale_dtype)
    inverse = _reciprocal(scale.astype(jnp.float32))
    code_dtype = jnp.uint8 if format.bits <= 8 else jnp.uint16
    if format.zero == "point":
        zero = jnp.clip(jnp.rint(-low * inverse), 0, 2**format.bits - 1).astype(code_dtype)
        codes = jnp.clip(jnp.rint(groups * inverse) + zero, 0, 2**format.bits - 1)
    elif format.zero == "shift":
        zero = (-low).astype(scale_dtype)
        codes = jnp.clip(jnp.rint((groups + zero) * inverse), 0, 2**format.bits - 1)
    else:
        codes = _nearest_code(groups * inverse, recipe)
    largest = jnp.where(jnp.isfinite(groups).all(), jnp.abs(exact).max(), jnp.nan)
    return codes.astype(code_dtype).T, scale, zero, largest


def _reciprocal(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) > 1e-35, 1 / x, 0)


def _searched_scale(groups: jax.Array, recipe: Recipe) -> jax.Array:
    """Tries a few ranges for each group, fits the scale to the levels they give, and keeps the least squared error."""
    low, high = groups.min(0), groups.max(0)
    extreme = jnp.where(high > -low, high, low)
    lowest = -(2 ** (recipe.format.bits - 1)) if recipe.table is None else recipe.table[0]
    if recipe.format.bits >= 8:
        return extreme / lowest
    unit = groups * _reciprocal(extreme)
    best_fit, best_scale = jnp.zeros_like(extreme), jnp.zeros_like(extreme)
    for landing in _LANDINGS:
        levels = _nearest_level(unit * (lowest * landing), recipe)
        overlap, energy = (levels * unit).sum(0), (levels * levels).sum(0)
        scale = overlap * _reciprocal(energy)
        best_scale = jnp.where(scale * overlap > best_fit, scale, best_scale)
        best_fit = jnp.maximum(scale * overlap, best_fit)
    return best_scale * extreme


def _nearest_level(x: jax.Array, recipe: Recipe) -> jax.Array:
    if recipe.table is None:
        return _nearest_integer(x, recipe.format)
    return _by_interval(x, recipe.table, recipe.table)


def _nearest_code(x: jax.Array, recipe: Recipe) -> jax.Array:
    format = recipe.format
    if recipe.table is not None:
        return _by_interval(x, recipe.table, tuple(range(len(recipe.table))))
    if format.kind == "int":
        return _nearest_integer(x, format) + 2 ** (format.bits - 1)
    largest = float(jnp.finfo(jnp.dtype(format.kind)).max)
    return lax.bitcast_convert_type(jnp.clip(x, -largest, largest).astype(format.kind), jnp.uint8)


def _nearest_integer(x: jax.Array, format: QFormat) -> jax.Array:
    return jnp.clip(jnp.rint(x), -(2 ** (format.bits - 1)), 2 ** (format.bits - 1) - 1)


def _by_interval(x: jax.Array, table: tuple[float, ...], results: tuple[float, ...]) -> jax.Array:
    """The result that goes with the nearest entry of `table`. Comparisons vectorize where a gather would not."""
    chosen = jnp.full_like(x, results[0])
    for (below, above), result in zip(itertools.pairwise(table), results[1:], strict=True):
        chosen = jnp.where(x > (below + above) / 2, result, chosen)
    return chosen
