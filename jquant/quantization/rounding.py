"""Quantizes one matrix, a slab at a time, so that no float32 copy of it exists."""

import collections
import ctypes
import functools
import platform
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant import programs
from jquant.errors import SchemeError
from jquant.quantization.grids import code_dtype, snap
from jquant.quantization.ranges import fit_ranges
from jquant.quantization.recipes import Extremes, Recipe
from jquant.quantization.rescaling import UNSCALED, Rescaling
from jquant_kernels import QArray
from jquant_kernels.bits import AnyArray

# Two slab sizes serve every matrix, so a recipe compiles at most twice. A search passes over its slab many times, so
# that one must fit the processor's cache.
_SMALL_SLAB, _SEARCHED_SLAB, _PLAIN_SLAB = 1 << 15, 1 << 17, 1 << 19
_ODD_GROUPS = 16
_SLABS_IN_FLIGHT = 3
# Below this, float16 keeps fewer than eight bits of the largest scale.
_FLOAT16_SCALES = (2.0**-16, 65504.0)
# As a share of the median: an input that was silent in the data may not be so later.
_LEAST_IMPORTANCE = 0.05

type Bounds = tuple[np.float32, np.float32] | None


class Rows(Protocol):
    """A matrix that is read only as it is indexed."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, rows: slice | np.ndarray, /) -> np.ndarray: ...


class _Groups(NamedTuple):
    """`values` is `[N, K]` and `rows` is `[N]`. `importance` and `columns` are one row's `[groups, group_size]`."""

    values: np.ndarray | Rows
    importance: np.ndarray
    columns: np.ndarray
    rows: np.ndarray


class _Slab(NamedTuple):
    """Attributes:
    values: `[count, group_size]`.
    rows: `[count]`, a factor for each group.
    columns: `[at least a row's groups, group_size]` factors, of which each group takes that at its `places`.
    importance: `[group_size, count]`, for a search.
    """

    values: AnyArray
    rows: AnyArray
    columns: AnyArray
    places: AnyArray
    importance: AnyArray


def quantize_array(
    matrix: np.ndarray | jax.Array | Rows,
    recipe: Recipe,
    *,
    name: str = "The matrix",
    importance: np.ndarray | None = None,
    rescaling: Rescaling = UNSCALED,
) -> QArray:
    """`matrix` `[..., N, K]`, with a row for each output, in the portable layout on the host.

    Args:
        importance: `[K]`, the mean square of each input, by which a search weights the errors.
        rescaling: multiplies the matrix first. `importance` is that of the result's inputs.
    """
    format = recipe.format
    if len(matrix.shape) not in (2, 3) or 0 in matrix.shape or not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise SchemeError(f"{name} is {matrix.dtype} {matrix.shape}; expected a float matrix or a stack of them.")
    if importance is not None and (importance.shape != matrix.shape[-1:] or not _is_unsigned(importance)):
        raise SchemeError(f"The importance for {name} must be {matrix.shape[-1]} finite, unsigned numbers.")
    recipe = recipe.for_dtype(matrix.dtype)
    along_output, bounds = format.group_axis == "output", None
    matrix = np.asarray(matrix) if hasattr(matrix, "__array__") else matrix
    if not recipe.is_by_row:
        whole, rescaling = rescaling.weight(matrix[:]), UNSCALED
        matrix = whole.mT if along_output else whole
        if isinstance(recipe.ranges, Extremes) and recipe.ranges.per_tensor:
            bounds = np.float32(whole.min()), np.float32(whole.max())
    *leading, width = matrix.shape
    size = min(format.group_size or width, width)
    weights = np.pad(_relative(None if along_output else importance, width), (0, -width % size))
    columns = np.pad(rescaling.columns if rescaling.columns is not None else _ones(width), (0, -width % size), "edge")
    rows = rescaling.rows if rescaling.rows is not None else _ones(1)
    values = matrix if len(leading) == 1 else matrix[:].reshape(-1, width)
    groups = _Groups(values, weights.reshape(-1, size), columns.reshape(-1, size), rows)
    rounded = functools.partial(_round, groups, bounds, recipe)
    codes, scale, zero, largest = rounded(np.dtype(recipe.scale_dtype))
    if np.isnan(largest):
        raise SchemeError(f"{name} holds NaN or infinite weights, which cannot be quantized.")
    overflowed = zero is not None and not np.isfinite(zero).all()
    fits = not largest or _FLOAT16_SCALES[0] <= largest <= _FLOAT16_SCALES[1]
    if scale.dtype == np.float16 and (overflowed or not fits):
        codes, scale, zero, _ = rounded(np.dtype(np.float32))
    parts = (codes.reshape(*leading, -1)[..., :width], *jax.tree.map(lambda a: a.reshape(*leading, -1), (scale, zero)))
    codes, scale, zero = jax.tree.map(np.matrix_transpose, parts) if along_output else parts
    table = None if recipe.table is None else np.asarray(recipe.table, np.float32)
    if isinstance(matrix, np.ndarray):
        release_freed_memory(matrix.size)
    return QArray.from_codes(codes, scale, format, zero=zero, table=table)


def release_freed_memory(weights: int) -> None:
    """glibc keeps the pages of earlier tensors and of the compiler, which adds several tensors to a load's peak.

    Faulting them in again takes time, which a matrix of few `weights` is not worth.
    """
    if weights > _SEARCHED_SLAB and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _ones(count: int) -> np.ndarray:
    return np.ones(count, np.float32)


def _is_unsigned(values: np.ndarray) -> bool:
    return bool((np.isfinite(values) & (values >= 0)).all())


def _relative(importance: np.ndarray | None, width: int) -> np.ndarray:
    if importance is None or not importance.any():
        return _ones(width)
    typical = np.median(importance[importance > 0])
    return np.minimum(importance.astype(np.float64) / typical + _LEAST_IMPORTANCE, 1e5).astype(np.float32)


def _round(
    groups: _Groups, bounds: Bounds, recipe: Recipe, scale_dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, float]:
    outputs, largest, count = None, 0.0, groups.values.shape[0] * len(groups.columns)
    for start, (*results, slab_largest) in _round_slabs(groups, bounds, recipe, scale_dtype):
        outputs = outputs or jax.tree.map(lambda a: np.empty((count, *a.shape[1:]), a.dtype), results)
        for output, result in zip(outputs, results, strict=True):
            if output is not None:
                output[start : start + result.shape[0]] = np.asarray(result)[: count - start]
        largest = float(np.maximum(largest, np.asarray(slab_largest)))
    assert outputs is not None
    codes, scale, zero = outputs
    return codes, scale, zero, largest


def _round_slabs(
    matrix: _Groups, bounds: Bounds, recipe: Recipe, scale_dtype: np.dtype
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each slab's first group and results, which may overlap. The device works a few slabs ahead of the caller."""
    (height, width), (per_row, size) = matrix.values.shape, matrix.columns.shape
    large = _SEARCHED_SLAB if recipe.is_searched else _PLAIN_SLAB
    count = max((large if height * per_row * size > 2 * _SMALL_SLAB else _SMALL_SLAB) // size, per_row)
    # Rows whose length is a power of two would all fall into one set of the processor's cache.
    count += _ODD_GROUPS if count >= 8 * _ODD_GROUPS else 0
    # Every slab starts a row, so that all find the same columns.
    step = count // per_row
    columns = np.pad(matrix.columns, ((0, max(_SMALL_SLAB // size - per_row, 0)), (0, 0)))
    places = np.tile(np.arange(per_row, dtype=np.int32), step + 1)[:count]
    importance = np.tile(matrix.importance.T, step + 1)[:, :count] if recipe.is_searched else None
    shared = jax.device_put((columns, places, importance))
    pending: collections.deque[tuple[int, tuple[Any, ...]]] = collections.deque()
    for row in range(0, height, step):
        values = matrix.values[row : row + step + 1]
        if width % size:
            # Repeats of a short group's last weight leave its range as it is.
            values = np.pad(values, ((0, 0), (0, -width % size)), mode="edge")
        values = values.reshape(-1, size)[:count]
        if len(values) < count:
            values = np.concatenate([values, np.zeros((count - len(values), size), values.dtype)])
        rows = matrix.rows[np.arange(row, row + step + 1) % len(matrix.rows)].repeat(per_row)[:count]
        pending.append((row * per_row, _round_groups(_Slab(values, rows, *shared), bounds, recipe, scale_dtype)))
        if len(pending) > _SLABS_IN_FLIGHT:
            yield pending.popleft()
    yield from pending


@functools.partial(programs.jit, static_argnums=(2, 3), compiler_options={"xla_cpu_prefer_vector_width": 512})
def _round_groups(
    slab: _Slab, bounds: Bounds, recipe: Recipe, scale_dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array]:
    """Codes, scales and zeros for a slab, and the largest scale before its rounding."""
    values = slab.values.astype(jnp.float32) * slab.rows[:, None] * slab.columns[slab.places]
    # XLA's extremes can pass over a NaN.
    values = jnp.where(jnp.isnan(values), jnp.inf, values)
    if recipe.is_searched:
        # With a group in each column, sums over a group are plain vector additions.
        groups = _transposed(values)
        low, high = groups.min(0), groups.max(0)
    else:
        groups = lax.optimization_barrier(values)
        low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    # Zero if all weights are finite, and otherwise NaN.
    poison = (low * 0 + high * 0).sum()
    if bounds is not None:
        low, high = (jnp.full_like(low, end) for end in bounds)
    exact, zero = fit_ranges(groups, slab.importance, low, high, recipe)
    scale = exact.astype(scale_dtype)
    if zero is not None:
        zero = zero.astype(scale_dtype if recipe.format.zero == "shift" else code_dtype(recipe))
    codes, _ = snap(groups, scale, zero, recipe)
    return _transposed(codes) if recipe.is_searched else codes, scale, zero, jnp.abs(exact).max() + poison


def _transposed(x: Any) -> jax.Array:
    """Moves the data. XLA would only relabel the axes, and every later step would then read with a stride."""
    return lax.optimization_barrier(lax.optimization_barrier(x).T.reshape(-1)).reshape(x.shape[::-1])
