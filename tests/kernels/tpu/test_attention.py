import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import AttentionOptions, KeyValues
from jquant_kernels.backend import Declined
from tests.kernels import checks
from tests.kernels.tpu.lowering import on_chip

BF16, F32, INT8 = jnp.bfloat16, jnp.float32, jnp.int8


def test_grouped_heads_over_a_ragged_cache(backend):
    checks.check_attention(backend, [1, 600], 600, 4, 2, 64, BF16, BF16)


def test_an_int8_cache_with_a_window_and_a_soft_cap(backend):
    with on_chip("v4"):
        checks.check_attention(backend, [1090], 1100, 6, 2, 80, F32, INT8, count=2, window=400, soft_cap=3.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ends", "capacity", "heads", "kv_heads", "dtype", "cache_dtype", "options"),
    [
        ([3, 384, 385], 700, 3, 1, F32, F32, {"count": 3}),
        ([530], 640, 2, 1, BF16, INT8, {"every": True}),
        ([40, 17], 40, 10, 10, jnp.float16, INT8, {}),
        ([300, 10], 300, 2, 2, F32, BF16, {"count": 4, "causal": False}),
        ([140], 128, 2, 1, F32, F32, {"window": 20}),
        ([600], 600, 2, 1, BF16, F32, {"window": 1}),
    ],
)
def test_other_shapes_and_options(backend, ends, capacity, heads, kv_heads, dtype, cache_dtype, options):
    checks.check_attention(backend, ends, capacity, heads, kv_heads, 32, dtype, cache_dtype, **options)


def test_blocks_out_of_sight_are_not_read(backend):
    """Every slot is NaN but for one block, and the second sequence is empty."""
    values = jnp.full((2, 1, 2048, 32), jnp.nan).at[0, :, 1024:1536].set(2).at[1, :, :512].set(0)
    cache, queries = KeyValues(keys=values, values=values), jnp.ones((2, 1, 1, 32))
    kernel = backend.attention(queries, cache, AttentionOptions(scale=1, window=100), None)[0]
    mixed = jax.jit(kernel.run)(queries, cache, jnp.array([1300, 0]), None)
    np.testing.assert_allclose(mixed[0], 2, rtol=1e-6)
    assert np.isfinite(mixed[1]).all()


def test_what_the_kernel_cannot_take_is_declined(backend):
    cache, options = KeyValues.zeros(1, 1, 128, 32, BF16), AttentionOptions(scale=1)
    query = jnp.ones((1, 1, 1, 32), BF16)
    with pytest.raises(Declined, match="prefill"):
        backend.attention(jnp.ones((1, 9, 1, 32), BF16), cache, options, None)
    with pytest.raises(Declined, match="bias"):
        backend.attention(query, cache, options, jnp.zeros((1, 1, 1, 128)))
    with pytest.raises(Declined, match="too short"):
        backend.attention(query, KeyValues.zeros(1, 1, 1, 32, BF16), options, None)
    with pytest.raises(Declined, match="not float16"):
        backend.attention(query, dataclasses.replace(cache, values=cache.values.astype(jnp.float16)), options, None)
