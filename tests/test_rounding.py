import ml_dtypes
import numpy as np
import pytest

import jquant
from jquant import QFormat, Recipe, quantize_array
from jquant.errors import SchemeError
from jquant.nn import dequantize
from jquant.quantization import resolve_scheme
from jquant_kernels.samples import relative_error

INT4, INT8 = resolve_scheme("int4").dense, resolve_scheme("int8").dense
# Each with the relative error that its steps allow on normal weights.
RECIPES = [
    (INT8, 0.006),
    (INT4, 0.078),
    (Recipe(format=QFormat(bits=4, group_size=32)), 0.087),
    (Recipe(format=QFormat(bits=4, group_size=32, zero="point")), 0.085),
    (Recipe(format=QFormat(bits=3, group_size=32, zero="shift", group_axis="output")), 0.18),
    (Recipe(format=QFormat(bits=8, kind="float8_e4m3fn")), 0.028),
]
each_recipe = pytest.mark.parametrize(("recipe", "bound"), RECIPES, ids=[str(recipe.format) for recipe, _ in RECIPES])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@each_recipe
@pytest.mark.parametrize("size", [1, 1e-30, 1e-6, 1e8])
def test_error_is_small_at_any_magnitude_and_a_ragged_width(recipe, bound, size):
    weight = normal(70, 77) * np.float32(size)
    assert relative_error(dequantize(quantize_array(weight, recipe)), weight) < bound


@each_recipe
def test_zero_constant_tiny_and_outlier_groups_stay_close(recipe, bound):
    weight = normal(70, 77)
    weight[0], weight[1], weight[2], weight[3, 5] = 0, 0.37, weight[2] * 1e-30, 3000
    restored = np.asarray(dequantize(quantize_array(weight, recipe)))
    assert np.isfinite(restored).all()
    assert restored[3, 5] == pytest.approx(3000, rel=0.02)
    if recipe.format.group_axis == "input":
        assert not restored[0].any()
        np.testing.assert_allclose(restored[1], 0.37, rtol=0.01)
        assert relative_error(restored[4:], weight[4:]) < bound


def test_a_row_is_rounded_alike_wherever_the_slabs_fall():
    weight = normal(2100, 288).astype(ml_dtypes.bfloat16)
    whole, tail = quantize_array(weight, INT4), quantize_array(weight[1800:], INT4)
    # Slabs of another size sum in another order, which can move a scale by its last bit.
    assert relative_error(dequantize(whole)[1800:], dequantize(tail)) < 1e-4
    assert whole.nbytes == weight.size * 4.5 / 8 + 64


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("recipe", [INT4, INT8])
def test_weights_that_are_not_finite_are_refused_by_name(recipe, value):
    weight = normal(1100, 64)
    weight[3, 9] = value
    with pytest.raises(SchemeError, match=r"mlp\.weight holds NaN or infinite"):
        quantize_array(weight, recipe, name="mlp.weight")


@pytest.mark.parametrize("matrix", [np.ones(8, np.float32), np.ones((0, 8), np.float32), np.ones((8, 8), np.int32)])
def test_only_float_matrices_are_taken(matrix):
    with pytest.raises(jquant.JQuantError, match="expected a float matrix"):
        quantize_array(matrix, INT8)
