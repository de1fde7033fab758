"""Chooses scales and zeros. In a search, each column of `groups` `[group_size, count]` is one group."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.quantization.grids import divided, half, limits, nearest_level, reciprocal
from jquant.quantization.recipes import Extremes, HalfExtremes, PowerOfTwo, Recipe

type Fit = tuple[jax.Array, jax.Array | None]


def fit_ranges(groups: jax.Array, importance: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe) -> Fit:
    """The float32 scale and zero of each group, whose weights span `low` to `high`."""
    zero, top = recipe.format.zero, limits(recipe)[1]
    if zero == "point":
        low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
    if recipe.is_searched:
        return (_search_with_zero if zero else _search)(groups, importance, low, high, recipe)
    if zero:
        scale = divided(high - low, top)
        if isinstance(recipe.ranges, HalfExtremes):
            # PyTorch divides a number by a tensor through its reciprocal. Where that overflows, float32 is kept.
            gain = half(half(reciprocal(half(high - low))) * top)
            scale = jnp.where(jnp.isfinite(gain) & (gain > 0), reciprocal(gain), scale)
        return scale, -low if zero == "shift" else jnp.rint(-low * reciprocal(scale))
    largest = jnp.maximum(high, -low)
    match recipe.ranges:
        case PowerOfTwo():
            _, exponent = jnp.frexp(largest / (top * 7 / 6))
            return jnp.where(largest > 0, jnp.ldexp(1.0, exponent), 0), None
        case Extremes(level=level) if level is not None:
            return divided(largest, level), None
    return divided(largest, top), None


def _search(groups: jax.Array, importance: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe) -> Fit:
    """Lets the largest weight land near either end of the grid, and fits a scale to the levels that each try gives."""
    lowest, highest = limits(recipe)
    # A coarse grid gains by clipping or by leaving its end unused. A fine one only needs a shift of a few steps.
    reach = (0.78, 1.22) if recipe.format.bits <= 4 else (1 - 3.5 / highest, 1 + 0.7 / highest)
    landings = np.concatenate([lowest * np.linspace(*reach, 9), highest * np.linspace(*reach, 7)], dtype=np.float32)
    extreme = jnp.where(high > -low, high, low)

    units = groups * reciprocal(extreme)

    def terms(unit: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
        miss = unit - nearest_level(unit * landings[:, None], recipe) * (1 / landings[:, None])
        return weight * miss * miss, weight * miss * unit

    squares, overlap = _summed(terms, units, importance)
    error, stretch = _refit(squares, overlap, (importance * units * units).sum(0))
    return _at_least(error, stretch / landings[:, None]) * extreme, None


def _search_with_zero(groups: jax.Array, importance: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe) -> Fit:
    """Clips either end of the range by up to three fifths of a step, and refits the scale, and a shift too."""
    top, span = limits(recipe)[1], high - low
    below, above = np.meshgrid(*[np.array([0, 0.2, 0.4, 0.6], np.float32)] * 2)
    gain, offset = (top + below + above).reshape(-1, 1), -below.reshape(-1, 1)
    has_shift = recipe.format.zero == "shift"
    point = jnp.zeros(()) if has_shift else jnp.clip(jnp.rint(offset - low * reciprocal(span) * gain), 0, top)

    units = (groups - low if has_shift else groups) * reciprocal(span)
    # A fitted shift takes up the mean of what is missed.
    total = importance.sum(0)
    mean = (importance * units).sum(0) / total if has_shift else 0

    def terms(unit: jax.Array, weight: jax.Array) -> tuple[jax.Array, ...]:
        miss = unit - (nearest_level(unit * gain + (offset if has_shift else point), recipe) - point) * (1 / gain)
        return weight * miss * miss, weight * miss * (unit - mean), weight * miss

    squares, overlap, misses = _summed(terms, units, importance)
    mean_miss = misses / total if has_shift else 0
    error, stretch = _refit(squares - misses * mean_miss, overlap, (importance * jnp.square(units - mean)).sum(0))
    zero = -low - _at_least(error, mean - stretch * (mean - mean_miss)) * span if has_shift else _at_least(error, point)
    return _at_least(error, stretch / gain) * span, zero


def _refit(squares: jax.Array, overlap: jax.Array, energy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The error that is left when the rounded weights are stretched to fit best, and the factor that does it.

    The arguments are sums of `miss * miss`, `miss * exact` and `exact * exact`. The first two are small, so float32
    tells tries apart even on a fine grid.
    """
    change = (overlap - squares) * reciprocal(energy - 2 * overlap + squares)
    return squares - change * (overlap - squares), 1 + change


def _summed(
    terms: Callable[[jax.Array, jax.Array], tuple[jax.Array, ...]], units: jax.Array, importance: jax.Array
) -> tuple[jax.Array, ...]:
    """Sums `[tries, count]` over each group. XLA's CPU code for this loop is five times faster than for a reduction."""

    def add(sums: tuple[jax.Array, ...], row: tuple[jax.Array, jax.Array]) -> tuple[tuple[jax.Array, ...], None]:
        return jax.tree.map(jnp.add, sums, terms(*row)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(terms, units[0], importance[0]))
    return lax.scan(add, zeros, (units, importance))[0]


def _at_least(error: jax.Array, values: jax.Array) -> jax.Array:
    """Each group's value from the try with the least error."""
    # A chain of selects vectorizes, where `argmin` and a gather do not.
    values = jnp.broadcast_to(values, error.shape)
    least, chosen = error[0], values[0]
    for index in range(1, len(error)):
        is_less = error[index] < least
        least, chosen = jnp.where(is_less, error[index], least), jnp.where(is_less, values[index], chosen)
    return chosen
