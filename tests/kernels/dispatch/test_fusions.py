"""A fusion gives what its steps give one by one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import KeyValues, Nonlinearity, Normalization, OperandError, QFormat, Rotation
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
        ("residual", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), residual=x)),
        ("features", lambda x: kernels.fused_matmul(x, random_weight((4, 8), QFormat(bits=8)), nonlinearity=GATED)),
    ],
)
def test_bad_operands(match, call):
    with pytest.raises(OperandError, match=match):
        call(normal((1, 2, 4, 8)))
