import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels
from jquant_kernels import AttentionOptions, KeyValues
from jquant_kernels.samples import relative_error
from tests.kernels import checks
from tests.kernels.cpu import suite

# One query for each head runs along spans of the cache, and many run in tiles.
COUNTS = [1, 45]
OPTIONS = AttentionOptions(scale=0.125)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("cache_dtype", [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int8])
def test_caches(backend, count, cache_dtype):
    checks.check_attention(backend, [45, 256, 257, 600], 600, 6, 2, 64, jnp.float32, cache_dtype, count=count)


@pytest.mark.parametrize("count", [2, 45])
@pytest.mark.parametrize(
    "options",
    [{"window": 70}, {"causal": False}, {"soft_cap": 50.0, "bias": True}, {"causal": False, "window": 20}],
    ids=str,
)
def test_options(backend, count, options):
    checks.check_attention(backend, [45, 290, 605], 600, 6, 2, 64, jnp.float32, jnp.float16, count=count, **options)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3, 16, 130])
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(1, 1, 2), (7, 1, 80), (16, 2, 256), (4, 4, 512)])
def test_shapes(backend, count, heads, kv_heads, head_dim):
    checks.check_attention(backend, [130, 333], 333, heads, kv_heads, head_dim, jnp.float32, jnp.float16, count=count)


@pytest.mark.parametrize(("lengths", "options"), [([1, 2], {"causal": False}), ([3, 70, 1, 9], {"window": 20})])
def test_packed_sequences(backend, lengths, options):
    suite.check_packed_attention(backend, lengths, **options)


def test_narrow_queries(backend):
    checks.check_attention(backend, [45], 600, 6, 2, 64, jnp.bfloat16, jnp.bfloat16)


def random_problem(batch, count):
    keys, values = (checks.normal((batch, 2, 300, 64), jnp.float16, seed) for seed in (2, 3))
    return checks.normal((batch, count, 6, 64)), KeyValues(keys=keys, values=values)


@pytest.mark.parametrize("count", COUNTS)
def test_ends_may_be_anything(count):
    queries, cache = random_problem(5, count)
    ends = jnp.array([-(2**31), -1, 0, 400, 2**31 - 1], jnp.int32)
    actual = np.asarray(jquant_kernels.attention(queries, cache, ends, OPTIONS))
    expected = jquant_kernels.attention(queries, cache, ends, OPTIONS, backend="reference")
    assert not actual[:3].any()
    assert relative_error(actual[3:], expected[3:]) < checks.TOLERANCE["float32"]


@pytest.mark.parametrize("count", COUNTS)
def test_nan_counts_only_in_filled_slots(count):
    queries, cache = random_problem(5, count)
    cache = jax.tree.map(lambda buffer: buffer.at[:, :, 100:].set(jnp.nan), cache)
    result = np.asarray(jquant_kernels.attention(queries, cache, jnp.array([100] * 4 + [200], jnp.int32), OPTIONS))
    assert np.isfinite(result[:4]).all()
    assert np.isnan(result[4]).all()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.int8])
def test_append(backend, dtype):
    suite.check_append(backend, dtype)


def test_a_decode_loop_does_not_copy_the_cache():
    @functools.partial(jax.jit, donate_argnums=0)
    def decode(cache, queries):
        def step(position, carry):
            cache, queries = carry
            cache = jquant_kernels.append(cache, queries[:, :, :2], queries[:, :, 4:], position[None])
            return cache, jquant_kernels.attention(queries, cache, position[None] + 1, OPTIONS)

        return jax.lax.fori_loop(0, 4, step, (cache, queries))

    cache = KeyValues.zeros(1, 2, 4096, 64, jnp.float16)
    memory = decode.lower(cache, checks.normal((1, 1, 6, 64))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < cache.keys.nbytes / 4


@pytest.mark.parametrize("options", [{"causal": False}, {"window": 70, "soft_cap": 3.0}], ids=str)
def test_rounding_to_16_bits(backend, options):
    suite.check_rounded_attention(backend, **options)


def test_a_few_tokens_at_once_get_the_bits_of_one_at_a_time():
    queries, cache = checks.normal((1, 15, 6, 64)), KeyValues.of(*checks.normal((2, 1, 300, 2, 64), jnp.float16))
    steps = [jquant_kernels.attention(queries[:, [at]], cache, np.int32([251 + at]), OPTIONS) for at in range(15)]
    together = jquant_kernels.attention(queries, cache, np.int32([265]), OPTIONS)
    np.testing.assert_array_equal(together, np.concatenate(steps, axis=1))
