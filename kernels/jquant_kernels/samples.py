"""Seeded random operands, for tests, benchmarks and the check of a kernel on a new chip."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jquant_kernels.bits import packed_width
from jquant_kernels.qarray import TABLE_SIZE, QArray, QFormat

# One of each sort that every backend has kernels for.
FORMATS = [
    QFormat(bits=8),
    QFormat(bits=8, group_size=32),
    QFormat(bits=8, group_size=64, zero="point"),
    QFormat(bits=6, group_size=32),
    QFormat(bits=5, group_size=64, zero="shift"),
    QFormat(bits=4),
    QFormat(bits=4, group_size=32),
    QFormat(bits=4, group_size=128),
    QFormat(bits=4, group_size=128, zero="point"),
    QFormat(bits=4, group_size=96, zero="shift"),
    QFormat(bits=3, group_size=32, zero="point"),
    QFormat(bits=2, group_size=32, zero="point"),
    QFormat(bits=2, group_size=128, zero="shift"),
    QFormat(bits=4, kind="table", group_size=32),
    QFormat(bits=4, kind="table", group_size=64),
    QFormat(bits=8, kind="float8_e4m3fn"),
    QFormat(bits=8, kind="float8_e4m3fn", group_size=128),
    QFormat(bits=8, kind="float8_e5m2"),
]

# A block of a large random matrix has this many rows: whole units of every layout, and no power of two.
OUTPUT_PERIOD = 384
_EXPERT_PERIOD = 3
# A prime, so that no two rows of an array are alike.
_DISTINCT_VALUES = 262_139


def random_weight(
    shape: tuple[int, ...],
    format: QFormat,
    *,
    seed: int = 0,
    scale_dtype: DTypeLike = np.float16,
    whole_table: bool = False,
) -> QArray:
    """A portable array on the host that uses every code, with scales of both signs and weights of about 1 / sqrt(K)."""
    rng = np.random.default_rng(seed)
    levels, groups = 1 << format.bits, format.scale_shape(shape)
    codes = rng.integers(levels, size=shape, dtype=np.uint8 if format.bits <= 8 else np.uint16)
    table, spread = None, levels / 4
    if format.kind == "table":
        table, spread = np.sort(rng.uniform(-1, 1, TABLE_SIZE)), 0.5
        if whole_table:
            table, spread = np.rint(127 * table), 64
    elif format.kind != "int":
        values = np.arange(levels, dtype=np.uint8).view(jnp.dtype(format.kind)).astype(np.float32)
        codes, spread = np.where((np.abs(values) <= 448)[codes], codes, 0), 100
    scale = rng.uniform(0.5, 1.5, groups) * rng.choice([-1, 1], groups) / (spread * shape[-1] ** 0.5)
    zero = None
    if format.zero == "point":
        zero = rng.integers(levels, size=groups, dtype=codes.dtype)
    elif format.zero == "shift":
        zero = (rng.uniform(0, levels, groups) * scale).astype(scale_dtype)
    return QArray.from_codes(codes, scale.astype(scale_dtype), format, zero=zero, table=table)


def random_block(like: QArray, *, whole_table: bool = True) -> QArray:
    """The first rows and experts of a random array with the format and dtypes of the portable `like`."""
    shape = (
        *(min(size, _EXPERT_PERIOD) for size in like.shape[:-2]),
        min(like.shape[-2], OUTPUT_PERIOD),
        like.shape[-1],
    )
    block = random_weight(shape, like.format, scale_dtype=like.scale.dtype, whole_table=whole_table)
    return block if like.zero is None else dataclasses.replace(block, zero=np.asarray(block.zero, like.zero.dtype))


def random_values(shape: tuple[int, ...], dtype: DTypeLike, *, seed: int = 0) -> np.ndarray:
    """Normal values on the host: of about 1, or of about 32 in an 8-bit dtype."""
    values = np.random.default_rng(seed).standard_normal(min(_DISTINCT_VALUES, int(np.prod(shape))), np.float32)
    if jnp.dtype(dtype).itemsize == 1:
        values = np.clip(32 * values, -127, 127)
    return np.resize(values.astype(dtype), shape)


def abstract(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


@functools.cache
def abstract_weight(
    shape: tuple[int, ...],
    format: QFormat,
    pack: Callable[[QArray], QArray] | None = None,
    scale_dtype: DTypeLike = np.float16,
) -> QArray:
    """The shapes of a weight after `pack`, or of a portable one."""
    small = random_weight((1, 1), format, scale_dtype=scale_dtype)
    scale, zero = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(format.scale_shape(shape), leaf.dtype), (small.scale, small.zero)
    )
    codes = jax.ShapeDtypeStruct((*shape[:-1], packed_width(shape[-1], format.bits)), small.codes.dtype)
    portable = abstract(dataclasses.replace(small, codes=codes, scale=scale, zero=zero, shape=shape))
    return portable if pack is None else jax.eval_shape(pack, portable)


def repeated(blocks: Any, like: Any) -> Any:
    """A new tree like `like` on the device, each leaf filled by repeating that of `blocks` along every axis."""
    leaves, tree = jax.tree.flatten(like)
    return jax.tree.unflatten(tree, _repeat(jax.tree.leaves(blocks), tuple(leaf.shape for leaf in leaves)))


@functools.partial(jax.jit, static_argnums=1)
def _repeat(blocks: list[jax.Array], shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    def fill(block: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        for axis, (period, size) in enumerate(zip(block.shape, shape, strict=True)):
            if period != size:
                block = jnp.take(block, jnp.arange(size) % period, axis, mode="clip")
        return block.copy()

    return [fill(*pair) for pair in zip(blocks, shapes, strict=True)]


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The L2 norm of the difference over that of `expected`; NaN if either holds one."""
    first, second = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if first.shape != second.shape:
        raise ValueError(f"Shapes differ: {first.shape} and {second.shape}.")
    return float(np.linalg.norm(first - second) / max(float(np.linalg.norm(second)), 1e-300))
