import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest

import jquant
from jquant import QFormat, Recipe, quantize_array
from jquant.errors import SchemeError
from jquant.quantization import SCHEMES, Extremes, PowerOfTwo, Static, peers
from jquant_kernels.samples import relative_error

INT4, INT8 = SCHEMES["int4"].dense, SCHEMES["int8"].head
POINT = Recipe(format=QFormat(bits=4, group_size=32, zero="point"))
# Each with the relative error that its steps allow on normal weights.
RECIPES = [
    (SCHEMES["int8"].dense, 0.006),
    (INT8, 0.005),
    (INT4, 0.076),
    (SCHEMES["int3"].dense, 0.17),
    (SCHEMES["int2"].dense, 0.31),
    (SCHEMES["nf4"].dense, 0.085),
    (SCHEMES["mxfp4"].dense, 0.12),
    (SCHEMES["fp8"].dense, 0.028),
    (SCHEMES["fp8-e5m2"].dense, 0.055),
    (POINT, 0.08),
    (Recipe(format=QFormat(bits=3, group_size=32, zero="shift", group_axis="output"), ranges=Extremes()), 0.18),
]
each_recipe = pytest.mark.parametrize(("recipe", "bound"), RECIPES, ids=[str(recipe.format) for recipe, _ in RECIPES])
dequantize = jax.jit(jquant.nn.dequantize)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounded(weight, recipe, **options):
    return np.asarray(dequantize(quantize_array(weight, recipe, **options)))


@each_recipe
def test_error_is_small_at_any_magnitude_and_a_ragged_width(recipe, bound):
    for size in (1, 1e-30, 1e-6, 1e8):
        weight = normal(70, 77) * np.float32(size)
        assert relative_error(rounded(weight, recipe), weight) < bound


@each_recipe
def test_zero_constant_tiny_and_outlier_groups_stay_close(recipe, bound):
    weight = normal(70, 77)
    weight[0], weight[1], weight[2], weight[3, 5] = 0, 0.375, weight[2] * 1e-30, 3072
    restored = rounded(weight, recipe)
    assert np.isfinite(restored).all()
    assert restored[3, 5] == pytest.approx(3072, rel=0.02)
    if recipe.format.group_axis == "input":
        assert not restored[0].any()
        np.testing.assert_allclose(restored[1], 0.375, rtol=0.01)
        assert relative_error(restored[4:], weight[4:]) < bound


@each_recipe
def test_any_mixture_of_magnitudes_and_importance_gives_finite_weights(recipe, bound):
    for seed in range(10):
        random = np.random.default_rng(seed)
        sizes = np.float32([0, 1e-38, 1e-30, 1e-6, 1, 1e4, 1e30])[: 3 + seed % 5]
        weight = normal(70, 77, seed=seed) * random.choice(sizes, (70, 1)) + random.choice(sizes, (70, 1))
        restored = rounded(weight, recipe, importance=random.choice(sizes, 77))
        assert np.abs(restored).max() <= 2 * np.abs(weight).max()


@pytest.mark.parametrize("recipe", [INT8, INT4, SCHEMES["int2"].dense, POINT], ids=lambda recipe: str(recipe.format))
def test_a_search_beats_the_extremes_and_importance_beats_the_plain_search(recipe):
    weight, importance = normal(70, 77), np.ones(77, np.float32)
    importance[5::32] = 300
    searched = rounded(weight, recipe)
    plain = rounded(weight, dataclasses.replace(recipe, ranges=Extremes()))
    assert relative_error(searched, weight) < 0.97 * relative_error(plain, weight)
    weighted = rounded(weight, recipe, importance=importance)
    assert (np.square(weighted - weight) @ importance).sum() < 0.3 * (np.square(searched - weight) @ importance).sum()


def test_mxfp4_is_e2m1_times_a_power_of_two():
    weight = normal(70, 77)
    scale = 2 * quantize_array(weight, SCHEMES["mxfp4"].dense).scale.astype(np.float32).repeat(32, 1)[:, :77]
    assert (np.frexp(scale)[0] == 0.5).all()
    expected = np.clip(weight / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale
    np.testing.assert_array_equal(rounded(weight, SCHEMES["mxfp4"].dense), expected)


def test_a_row_is_rounded_alike_wherever_the_slabs_fall():
    weight, importance = normal(2100, 288).astype(ml_dtypes.bfloat16), np.exp(2 * normal(288))
    whole, tail = (quantize_array(rows, INT4, importance=importance) for rows in (weight, weight[1800:]))
    assert relative_error(dequantize(whole)[1800:], dequantize(tail)) < 1e-4
    assert whole.nbytes == weight.size * 4.5 / 8 + 64


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("recipe", [INT4, INT8, peers.ctranslate2("int16").dense])
def test_weights_that_are_not_finite_are_refused_by_name(recipe, value):
    weight = normal(1100, 64)
    weight[3, 9] = value
    with pytest.raises(SchemeError, match=r"mlp\.weight holds NaN or infinite"):
        quantize_array(weight, recipe, name="mlp.weight")


@pytest.mark.parametrize("matrix", [np.ones(8, np.float32), np.ones((0, 8), np.float32), np.ones((8, 8), np.int32)])
def test_only_float_matrices_are_taken(matrix):
    with pytest.raises(jquant.JQuantError, match="expected a float matrix"):
        quantize_array(matrix, INT8)


@pytest.mark.parametrize("importance", [np.ones(7), -np.ones(8), np.full(8, np.nan)])
def test_importance_must_fit(importance):
    with pytest.raises(SchemeError, match="8 finite, unsigned numbers"):
        quantize_array(normal(4, 8), INT8, importance=importance)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        (INT8, {"format": "int8"}, "QFormat"),
        (INT8, {"ranges": "search"}, r"Search\(\)"),
        (INT8, {"activations": "int4"}, "auto, precise, float"),
        (INT8, {"ranges": Extremes(level=0)}, "positive"),
        (INT8, {"inputs": "int8"}, "DynamicRounding"),
        (INT8, {"table": INT4.table}, "kind is 'table'"),
        (INT4, {"table": INT4.table[::-1]}, "ascending"),
        (POINT, {"ranges": PowerOfTwo()}, "symmetric"),
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(recipe, changes, message):
    with pytest.raises(SchemeError, match=message):
        dataclasses.replace(recipe, **changes)


def test_static_activations_need_a_signed_grid():
    with pytest.raises(SchemeError, match="not 'uint8'"):
        Static("uint8")
