"""The checks that every backend's kernels pass, each against the reference.

Each check runs the backend's best candidate, or all of them with `every=True`. A backend that declines fails the check.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jquant_kernels import AttentionOptions, KeyValues, reference
from jquant_kernels.samples import FORMATS as FORMATS
from jquant_kernels.samples import random_weight, relative_error

# Relative L2 error: a few roundings in the dtype. Rounding activations to int8 adds about 0.006.
TOLERANCE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 6e-3}
ROUNDED_TOLERANCE = 1.2e-2


def normal(shape, dtype=jnp.float32, seed=1):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


def packed(backend, weight):
    return jax.tree.map(backend.place, backend.pack(weight))


def assert_kernels_agree(kernels, operands, expected, dtype, *, may_round=False, every=False, keep=slice(None)):
    tolerance = ROUNDED_TOLERANCE if may_round else TOLERANCE[jnp.dtype(dtype).name]
    assert kernels
    for kernel in kernels if every else kernels[:1]:
        actual = jax.jit(kernel.run)(*operands)
        assert actual.dtype == dtype, kernel.name
        assert relative_error(np.asarray(actual)[keep], np.asarray(expected)[keep]) < tolerance, kernel.name


def assert_same_weight(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(left), np.asarray(right), strict=True)


def check_packing(backend, shape, format, scale_dtype=np.float16):
    weight = random_weight(shape, format, scale_dtype=scale_dtype)
    order = np.broadcast_to(np.arange(shape[-1], dtype=np.int32)[::-1], (*shape[:-2], shape[-1])).copy()
    weight = dataclasses.replace(weight, order=order)
    on_device = packed(backend, weight)
    assert_same_weight(jax.jit(backend.pack)(weight), on_device)
    assert_same_weight(jax.jit(backend.unpack)(on_device), weight)
    if len(shape) == 2:
        rows = jnp.array([shape[0] - 1, 0, shape[0] // 2, 0])
        assert_same_weight(jax.jit(backend.unpack)(on_device, rows), reference.take_rows(weight, rows))
    else:
        assert_same_weight(jax.jit(backend.unpack)(on_device.expert(1)), weight.expert(1))


def check_matmul(
    backend,
    rows,
    shape,
    format,
    dtype,
    *,
    bias=False,
    rounded=None,
    may_round=False,
    every=False,
    scale_dtype=np.float16,
):
    """`rounded` is int8 or an fp8 dtype, for activations that arrive as codes."""
    weight = random_weight(shape, format, scale_dtype=scale_dtype)
    x, x_scale = normal((rows, shape[1]), dtype), None
    if rounded is not None:
        x, x_scale = reference.round_rows(x, rounded)
    bias = normal(shape[:1], dtype, seed=2) if bias else None
    expected = jax.jit(reference.matmul)(x, weight, x_scale, bias)
    weight = packed(backend, weight)
    kernels = backend.matmul(x, weight, jnp.dtype(dtype), may_round)
    assert_kernels_agree(kernels, (x, weight, x_scale, bias), expected, dtype, may_round=may_round, every=every)


def check_tiled_matmul(backend, tile_rows, shape, format, dtype, *, may_round=False, every=False):
    weight = random_weight(shape, format)
    experts = np.array([shape[0] - 1, 0, -1, 1], np.int32)
    x = normal((len(experts), tile_rows, shape[2]), dtype)
    expected = np.asarray(x, np.float32) @ np.asarray(jax.jit(reference.dequantize)(weight))[experts].mT
    weight = packed(backend, weight)
    kernels = backend.tiled_matmul(x, weight, may_round)
    assert_kernels_agree(
        kernels, (x, weight, experts), expected, dtype, may_round=may_round, every=every, keep=experts >= 0
    )


def check_lookup(backend, count, shape, format, dtype, *, every=False):
    table = random_weight(shape, format)
    ids = jnp.asarray([shape[0] - 1, *np.random.default_rng(3).integers(shape[0], size=count - 1)], jnp.int32)
    expected = jax.jit(reference.lookup)(table, ids)
    table = packed(backend, table)
    assert_kernels_agree(backend.lookup(table, ids, jnp.dtype(dtype)), (table, ids), expected, dtype, every=every)


def exact_attention(queries, cache, ends, bias, options):
    """`reference.attention` in float64. Over a wide head, XLA's float32 sums alone can use up the tolerance."""
    _, count, heads, _ = queries.shape
    buffers = jax.jit(reference.read_cache, static_argnums=1)(cache, jnp.float32)
    keys, values = (np.asarray(each, np.float64).repeat(heads // each.shape[1], axis=1) for each in buffers)
    scores = options.scale * np.asarray(queries, np.float64).swapaxes(1, 2) @ keys.mT
    if options.soft_cap is not None:
        scores = options.soft_cap * np.tanh(scores / options.soft_cap)
    if bias is not None:
        scores += np.asarray(bias)
    mask = jax.jit(reference.cache_mask, static_argnums=(2, 3))(np.arange(-count, 0), ends, cache.capacity, options)
    weights = scipy.special.softmax(np.where(np.asarray(mask)[:, None], scores, np.finfo(np.float32).min), axis=-1)
    return (weights @ values).swapaxes(1, 2)


def check_attention(
    backend,
    ends,
    capacity,
    heads,
    kv_heads,
    head_dim,
    dtype,
    cache_dtype,
    *,
    count=1,
    bias=False,
    every=False,
    **options,
):
    """Slots past each end hold random values too, so a kernel that uses them fails."""
    options = AttentionOptions(scale=head_dim**-0.5, **options)
    queries = 2 * normal((len(ends), count, heads, head_dim), dtype)

    def buffer(seed):
        full = normal((len(ends), kv_heads, capacity, head_dim), seed=seed)
        if cache_dtype != jnp.int8:
            return full.astype(cache_dtype), None
        codes, scale = reference.round_rows(full, jnp.int8)
        return codes, scale[..., 0]

    (keys, key_scale), (values, value_scale) = buffer(4), buffer(5)
    cache = KeyValues(keys=keys, values=values, key_scale=key_scale, value_scale=value_scale)
    bias = normal((len(ends), heads, count, capacity), seed=6) if bias else None
    ends = jnp.asarray(ends, jnp.int32)
    expected = exact_attention(queries, cache, ends, bias, options)
    kernels = backend.attention(queries, cache, options, bias)
    assert_kernels_agree(kernels, (queries, cache, ends, bias), expected, dtype, every=every)
