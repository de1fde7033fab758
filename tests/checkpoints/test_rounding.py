"""Declared activation rounding, and layers in several parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant.checkpoints.linear import Linear, concatenate, split_experts
from jquant.errors import SchemeError
from jquant.nn import Dense
from jquant.nn.dense import ExpertDense
from jquant.nn.rounding import DynamicRounding, StaticRounding, rounded
from jquant.nn.weights import Composite, Part
from jquant_kernels import QFormat
from jquant_kernels.samples import random_weight
from tests.checkpoints import packers
from tests.checkpoints.harness import as_floats

X = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32) * np.logspace(-3, 1, 96, dtype=np.float32)


def static(scale, size=1, grid="int8"):
    return StaticRounding(grid=grid, scale=np.full(size, scale, np.float32))


def part(seed, rows, inputs, outputs=None):
    weight = random_weight((rows, 96), QFormat(bits=8), seed=seed)
    return Linear(str(seed), Composite((Part(weight, static(inputs), outputs and static(outputs, rows)),)))


@pytest.mark.parametrize("grid", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float4_e2m1fn"])
def test_float_grids_round_as_a_saturating_cast_does(grid):
    levels = np.arange(16 if "float4" in grid else 256, dtype=np.uint8).view(grid).astype(np.float32)
    levels = np.unique(levels[np.isfinite(levels)])
    x = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, levels * 1.03, [1e9, -np.inf]], dtype=np.float32)
    expected = np.clip(x, levels[0], levels[-1]).astype(grid).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(rounded)(x[:-1], static(1, grid=grid)), expected[:-1])


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (DynamicRounding(grid="int8"), packers.to_integers(X, packers.absmax(X) / np.float32(127.5))),
        (DynamicRounding(grid="int8", rule="asymmetric"), packers.asymmetric_tokens(X)),
        (
            DynamicRounding(grid="float4_e2m1fn", rule="microscaling", group_size=64),
            packers.by_groups(X, 64, packers.microscaled),
        ),
        (
            DynamicRounding(grid="int8", per_tensor=True),
            packers.to_integers(X, np.abs(X).max() / np.float32(127.5)),
        ),
    ],
)
def test_dynamic_scales_match_numpy_to_the_bit(rounding, expected):
    run = jax.jit(rounded)
    np.testing.assert_array_equal(run(X, rounding), expected)
    np.testing.assert_array_equal(run(0 * X, rounding), 0 * X)


@pytest.mark.parametrize(
    "options",
    [{"grid": "fp8"}, {"grid": "uint8"}, {"rule": "asymetric"}, {"rule": "microscaling"}, {"group_size": 0}],
)
def test_a_rounding_that_makes_no_sense_is_refused(options):
    with pytest.raises(SchemeError, match=str(*options.values())):
        DynamicRounding(**{"grid": "int8"} | options)


def test_permuted_parts_keep_their_scales_and_pass_gradients_through():
    parts = [part(0, 16, 0.1, 0.5), part(1, 16, 0.1), part(2, 16, 0.3, 0.25)]
    rows = np.r_[32:48, 31:-1:-1]
    linear = concatenate(parts).take(rows)
    assert [each.rows for each in linear.weight.parts] == [16, 32]
    layer = Dense(96, 48, use_bias=False)
    layer.assign(linear.weight)
    first, second, third = (
        packers.to_integers(X, np.float32(scale)) @ as_floats(each.weight).T
        for each, scale in zip(parts, (0.1, 0.1, 0.3), strict=True)
    )
    expected = np.hstack([packers.to_integers(first, 0.5), second, packers.to_integers(third, 0.25)])[:, rows]
    y, backward = jax.vjp(jax.jit(layer), X)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    np.testing.assert_allclose(backward(jnp.ones_like(y))[0][0], as_floats(linear.weight).sum(0), atol=1e-4)


def test_each_expert_rounds_by_its_own_scales():
    scales = (0.1, 0.2, 0.4, 0.4)
    parts = [part(seed, 16, scale) for seed, scale in enumerate(scales)]
    layer = ExpertDense(2, 96, (16, 16))
    layer.assign(split_experts(concatenate(parts), 2).weight, backend="reference")
    products = [
        packers.to_integers(X, np.float32(scale)) @ as_floats(each.weight).T
        for each, scale in zip(parts, scales, strict=True)
    ]
    experts = np.arange(len(X)) % 2
    expected = np.where(experts[:, None], np.hstack(products[2:]), np.hstack(products[:2]))
    np.testing.assert_allclose(jax.jit(layer)(X, experts), expected, atol=1e-4)
