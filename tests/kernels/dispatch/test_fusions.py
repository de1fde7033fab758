"""A fusion gives what its steps give one by one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import KeyValues, Nonlinearity, Normalization, OperandError, QFormat, Rotation
from jquant_kernels.dispatch import table
from jquant_kernels.samples import random_weight
from tests.kernels.checks import normal

GATED = Nonlinearity("silu", gated=True)


def branch(backend, weight, x, cache):
    """Every fusion in a row, on `x` `[B, T, 32]`."""
    norm = Normalization(scale=normal((32,), seed=1), bias=normal((32,), seed=2), epsilon=1e-5, centered=True)
    angles = normal((1, x.shape[1], 3), seed=3)
    heads = kernels.normalize(x, norm, backend=backend).reshape(*x.shape[:2], 4, 8)
    rotation, starts = Rotation(jnp.cos(angles), jnp.sin(angles)), jnp.arange(len(x), dtype=jnp.int32)
    queries, cache = kernels.split_heads(heads, 1, rotation, cache, starts, backend=backend)
    hidden = kernels.activate(jnp.tile(queries.reshape(*x.shape[:2], 16), 4), Nonlinearity("gelu"), backend=backend)
    return kernels.fused_matmul(hidden, weight, nonlinearity=GATED, residual=x, activations="float"), cache


@pytest.fixture(scope="module")
def twins():
    weight = random_weight((32, 32), QFormat(bits=8, group_size=32))
    return [functools.partial(branch, name, kernels.pack(weight, name)) for name in ("cpu", "reference")]


def assert_same(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max(), strict=True)


def test_under_vmap(twins):
    x, cache = normal((3, 2, 5, 32)), KeyValues.zeros(2, 1, 7, 8, jnp.float32)
    assert_same(*(jax.jit(jax.vmap(twin, (0, None)))(x, cache) for twin in twins))


def test_gradients(twins):
    def loss(twin, x):
        y, cache = twin(x, KeyValues.zeros(2, 1, 7, 8, jnp.float32))
        return (y**2).sum() + (cache.keys**3).sum()

    assert_same(*(jax.jit(jax.grad(functools.partial(loss, twin)))(normal((2, 5, 32))) for twin in twins))


def test_a_block_leaves_nothing_to_xla():
    weight, x = kernels.pack(random_weight((32, 64), QFormat(bits=8, group_size=32)), "cpu"), normal((2, 128))
    run = jax.jit(functools.partial(kernels.fused_matmul, nonlinearity=GATED))
    program = run.lower(x, weight, residual=x[:, :32]).compile().as_text()
    assert program.count(" custom-call(") == 1 and " fusion(" not in program


def test_a_batch_of_rows_gets_the_tile_of_as_many_rows():
    weight, x = kernels.pack(random_weight((32, 64), QFormat(bits=8, group_size=32)), "cpu"), normal((4, 64))
    whole, mapped = (
        re.findall(r"height=\d+", str(jax.make_jaxpr(run)(x, weight)))
        for run in (kernels.fused_matmul, jax.vmap(kernels.fused_matmul, (0, None)))
    )
    assert whole and set(mapped) == set(whole)


def test_rows_that_are_not_needed_under_vmap_and_grad():
    weight, x = kernels.pack(random_weight((32, 32), QFormat(bits=8, group_size=32)), "cpu"), normal((3, 7, 32))
    needed = np.arange(7) < np.array([[7], [0], [2]])

    def layers(x, needed):
        return kernels.feed_forward(x, weight, weight, Nonlinearity("gelu"), residual=x, needed=needed)

    def gradient(marks):
        return jax.grad(lambda x: (layers(x, marks) ** 2).sum(where=needed[..., None]))(x)

    expected = np.where(needed[..., None], jax.vmap(layers)(x, None), 0)
    np.testing.assert_array_equal(jax.vmap(layers)(x, needed), expected)
    np.testing.assert_array_equal(gradient(needed), gradient(None))


def test_a_tuning_table_can_leave_the_product_to_xla(monkeypatch):
    monkeypatch.setattr(table, "find", lambda key: ("xla", "tuned.json") if key.startswith("cpu matmul") else None)
    weight = kernels.pack(random_weight((48, 160), QFormat(bits=8, group_size=32)), "cpu")
    assert "jquant.Matmul" not in str(jax.make_jaxpr(kernels.fused_matmul)(normal((1, 160)), weight))


def test_starts_beyond_32_bits_do_not_wrap_into_the_cache():
    _, cache = kernels.split_heads(normal((1, 2, 4, 8)), 1, None, cache_of(1), np.int64([1 << 32]))
    assert not np.asarray(cache.keys).any()


def cache_of(kv_heads):
    return KeyValues.zeros(1, kv_heads, 7, 8, jnp.float32)


def test_no_rows():
    assert kernels.activate(jnp.zeros((0, 3, 8)), GATED).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("match", "call"),
    [
        ("Unknown function", lambda x: Nonlinearity("swish")),
        ("do not suit gated-silu", lambda x: kernels.activate(x[..., :7], GATED)),
        ("scale and bias", lambda x: kernels.normalize(x, Normalization(scale=x[0, 0], epsilon=0, centered=True))),
        ("more than 4 heads", lambda x: kernels.split_heads(x, 2)),
        ("rotation", lambda x: kernels.split_heads(x, 1, Rotation(x[:, :, 0, :5], x[:, :, 0, :5]))),
        ("rotation", lambda x: kernels.split_heads(x, 1, Rotation(1.0, 0.0))),
        ("do not fit a cache", lambda x: kernels.split_heads(x, 1, None, cache_of(2), np.int32([0]))),
        ("do not fit a cache", lambda x: kernels.split_heads(x, 1, None, cache_of(1), np.int32([0, 0]))),
        ("expected integers", lambda x: kernels.split_heads(x, 1, None, cache_of(1), np.float32([0]))),
        ("scale and bias", lambda x: kernels.normalize(1.0, Normalization(scale=1.0, epsilon=0, centered=True))),
        ("and a row", lambda x: kernels.take(x[:0], np.int32([0]), jnp.float32)),
        ("float dtype", lambda x: kernels.take(x, np.int32([0]), jnp.int32)),
        ("expected a NumPy", lambda x: kernels.fused_matmul([1.0] * 8, random_weight((4, 8), QFormat(bits=8)))),
        ("residual", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), residual=x)),
        ("booleans", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), needed=x[0] > 0)),
        ("booleans", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), needed=x[..., 0])),
        ("features", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), nonlinearity=GATED)),
    ],
)
def test_bad_operands(match, call):
    with pytest.raises(OperandError, match=match):
        call(normal((1, 2, 4, 8)))


def test_rows_are_skipped_after_an_activation_that_is_not_fused():
    weight, x = kernels.pack(random_weight((32, 40), QFormat(bits=8)), "cpu"), normal((70, 80))
    needed, options = np.arange(70) % 3 > 0, {"nonlinearity": GATED, "activations": "float"}
    whole, skipping = (kernels.fused_matmul(x, weight, needed=marks, **options) for marks in (None, needed))
    assert_same(whole, kernels.matmul(kernels.activate(x, GATED), weight, activations="float"))
    np.testing.assert_array_equal(skipping, np.where(needed[:, None], whole, 0))
