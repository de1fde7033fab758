"""A recipe's grid: the level that each code stands for, and the nearest one to a weight."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jquant.quantization.recipes import Extremes, HalfExtremes, Recipe


def limits(recipe: Recipe) -> tuple[float, float]:
    """The lowest and highest level, before any zero is taken off."""
    format = recipe.format
    if recipe.table is not None:
        return recipe.table[0], recipe.table[-1]
    if format.kind != "int":
        largest = float(jnp.finfo(jnp.dtype(format.kind)).max)
        return -largest, largest
    lowest = 0 if format.zero else -(2 ** (format.bits - 1))
    return lowest, lowest + 2**format.bits - 1


def nearest_level(x: jax.Array, recipe: Recipe) -> jax.Array:
    """For integer and table formats."""
    if recipe.table is None:
        return jnp.clip(jnp.rint(x), *limits(recipe))
    return _by_interval(x, recipe.table, recipe.table)


def snap(x: jax.Array, scale: jax.Array, zero: jax.Array | None, recipe: Recipe) -> tuple[jax.Array, jax.Array]:
    """The code nearest to each weight, and the weight that it stands for."""
    format = recipe.format
    scale = scale.astype(jnp.float32)
    offset = 0.0 if zero is None else zero.astype(jnp.float32)
    shift, point = (offset, 0.0) if format.zero == "shift" else (0.0, offset)
    # The last bit settles ties. The tools that name a level multiply by the reciprocal, and the others divide.
    # Adding `0 * x` keeps XLA from rewriting either.
    if isinstance(recipe.ranges, Extremes) and recipe.ranges.level:
        steps = x * reciprocal(scale + 0 * x)
    else:
        steps = jnp.where(scale == 0, 0, divided(x + shift, scale))
    if isinstance(recipe.ranges, HalfExtremes):
        narrow = half(half(x + shift) * half(reciprocal(scale)))
        steps = jnp.where(jnp.isfinite(narrow), narrow, steps)
    if recipe.table is not None:
        codes, levels = _by_interval(steps, recipe.table, range(len(recipe.table))), nearest_level(steps, recipe)
    elif format.kind == "int":
        levels = nearest_level(jnp.rint(steps) + point, recipe)
        codes = levels - limits(recipe)[0]
    else:
        codes, levels = _cast(jnp.clip(steps, *limits(recipe)), jnp.dtype(format.kind))
    return codes.astype(code_dtype(recipe)), (levels - point) * scale - shift


def code_dtype(recipe: Recipe) -> jnp.dtype:
    return jnp.dtype("uint8" if recipe.format.bits <= 8 else "uint16")


def divided(x: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A true division, where XLA would multiply by the reciprocal of a repeated divisor."""
    return x / (divisor + 0 * x)


def reciprocal(x: jax.Array) -> jax.Array:
    """Zero where the true value would overflow."""
    return jnp.where(jnp.abs(x) > 1e-35, 1 / x, 0)


def half(x: jax.Array) -> jax.Array:
    """Float32 `x`, rounded to float16."""
    return _cast(x, jnp.dtype("float16"))[1]


def _cast(x: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The bits of `x` in a narrow float type, and their value."""
    bits = lax.bitcast_convert_type(x.astype(dtype), jnp.dtype(f"uint{8 * dtype.itemsize}"))
    # Without the barrier, XLA may drop the cast there and back.
    return bits, lax.bitcast_convert_type(lax.optimization_barrier(bits), dtype).astype(jnp.float32)


def _by_interval(x: jax.Array, table: tuple[float, ...], results: Sequence[float]) -> jax.Array:
    """The result that goes with the nearest entry of `table`. Comparisons vectorize where a gather would not."""
    chosen = jnp.full_like(x, results[0])
    for (below, above), result in zip(itertools.pairwise(table), results[1:], strict=True):
        chosen = lax.select(x > (below + above) / 2, jnp.full_like(x, result), chosen)
    return chosen
