"""Seeded random operands, for tests, benchmarks and the check of a kernel on a new chip."""

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jquant_kernels.qarray import TABLE_SIZE, QArray, QFormat


def random_weight(
    shape: tuple[int, ...], format: QFormat, *, seed: int = 0, scale_dtype: DTypeLike = np.float16
) -> QArray:
    """A portable array on the host that uses every code, with scales of both signs and weights of about 1 / sqrt(K)."""
    rng = np.random.default_rng(seed)
    levels, groups = 1 << format.bits, format.scale_shape(shape)
    codes = rng.integers(levels, size=shape, dtype=np.uint8 if format.bits <= 8 else np.uint16)
    table, spread = None, levels / 4
    if format.kind == "table":
        table, spread = np.sort(rng.uniform(-1, 1, TABLE_SIZE)), 0.5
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


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """The L2 norm of the difference over that of `expected`; NaN if either holds one."""
    first, second = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if first.shape != second.shape:
        raise ValueError(f"Shapes differ: {first.shape} and {second.shape}.")
    return float(np.linalg.norm(first - second) / max(float(np.linalg.norm(second)), 1e-300))
