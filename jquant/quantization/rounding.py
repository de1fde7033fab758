"""Quantizes one matrix, a slab at a time, so that no float32 copy of it exists."""

import collections
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jquant.errors import SchemeError
from jquant.quantization.grids import round_groups
from jquant.quantization.schemes import Recipe
from jquant_kernels import QArray

# Two slab sizes serve every matrix, so a recipe compiles at most twice.
_LARGE_SLAB, _SMALL_SLAB = 1 << 19, 1 << 15
_SLABS_IN_FLIGHT = 4
# Below this, float16 keeps fewer than eight bits of the largest scale.
_FLOAT16_SCALES = (2.0**-16, 65504.0)


def quantize_array(matrix: np.ndarray | jax.Array, recipe: Recipe, *, name: str = "The matrix") -> QArray:
    """`matrix` `[..., N, K]`, with a row for each output, in the portable layout on the host."""
    format = recipe.format
    if matrix.ndim not in (2, 3) or matrix.size == 0 or not jnp.issubdtype(matrix.dtype, jnp.floating):
        raise SchemeError(f"{name} is {matrix.dtype} {matrix.shape}; expected a float matrix or a stack of them.")
    along_output = format.group_axis == "output"
    matrix = np.asarray(matrix).mT if along_output else np.asarray(matrix)
    *leading, width = matrix.shape
    size = min(format.group_size or width, width)
    if width % size:
        # Repeats of a short group's last weight leave its range as it is.
        matrix = np.pad(matrix, [*[(0, 0)] * len(leading), (0, -width % size)], mode="edge")
    groups = matrix.reshape(-1, size)
    codes, scale, zero, largest = _round(groups, recipe, np.dtype(np.float16))
    if np.isnan(largest):
        raise SchemeError(f"{name} holds NaN or infinite weights, which cannot be quantized.")
    overflowed = zero is not None and not np.isfinite(zero).all()
    if overflowed or (largest and not _FLOAT16_SCALES[0] <= largest <= _FLOAT16_SCALES[1]):
        codes, scale, zero, _ = _round(groups, recipe, np.dtype(np.float32))
    parts = (codes.reshape(*leading, -1)[..., :width], *jax.tree.map(lambda a: a.reshape(*leading, -1), (scale, zero)))
    codes, scale, zero = jax.tree.map(np.matrix_transpose, parts) if along_output else parts
    table = None if recipe.table is None else np.asarray(recipe.table, np.float32)
    return QArray.from_codes(codes, scale, format, zero=zero, table=table)


def _round(
    groups: np.ndarray, recipe: Recipe, scale_dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, float]:
    outputs, largest = None, 0.0
    for start, (*results, slab_largest) in _round_slabs(groups, recipe, scale_dtype):
        outputs = outputs or jax.tree.map(lambda a: np.empty((len(groups), *a.shape[1:]), a.dtype), results)
        for output, result in zip(jax.tree.leaves(outputs), jax.tree.leaves(results), strict=True):
            output[start : start + len(result)] = np.asarray(result)[: len(groups) - start]
        largest = np.maximum(largest, np.asarray(slab_largest))
    assert outputs is not None
    codes, scale, zero = outputs
    return codes, scale, zero, float(largest)


def _round_slabs(
    groups: np.ndarray, recipe: Recipe, scale_dtype: np.dtype
) -> Iterator[tuple[int, tuple[jax.Array, ...]]]:
    """Each slab's first group and results. The device works a few slabs ahead of the caller."""
    large, small = (max(1, weights // groups.shape[1]) for weights in (_LARGE_SLAB, _SMALL_SLAB))
    pending: collections.deque[tuple[int, tuple[jax.Array, ...]]] = collections.deque()
    start = 0
    while start < len(groups):
        count = large if len(groups) - start > large // 2 else small
        slab = groups[start : start + count]
        if len(slab) < count:
            slab = np.concatenate([slab, np.zeros((count - len(slab), groups.shape[1]), groups.dtype)])
        pending.append((start, round_groups(slab, recipe, scale_dtype)))
        start += count
        if len(pending) > _SLABS_IN_FLIGHT:
            yield pending.popleft()
    yield from pending
