"""Selection by blocks, at widths that the tiny models do not have."""

import jax
import numpy as np
import pytest

from jquant.generation.selection import first_largest, largest


@pytest.fixture
def values():
    values = np.random.default_rng(0).normal(size=(6, 5003)).astype(np.float32)
    values[1, -5:] += 10
    values[2, [300, 301, 4000]] = 9
    values[3, :-2] = -np.inf
    values[4] = -np.inf
    return values


def test_the_largest_are_those_of_a_sort(values):
    found, indices = jax.jit(largest, static_argnums=1)(values, 8)
    np.testing.assert_array_equal(found, -np.sort(-values)[:, :8])
    np.testing.assert_array_equal(np.take_along_axis(values, np.asarray(indices), 1)[:3], found[:3])
    assert indices.max() < 5003 and len(set(indices[2].tolist())) == 8


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf])
def test_the_first_largest_is_argmax(values, odd):
    values[5, 777] = odd
    np.testing.assert_array_equal(jax.jit(first_largest)(values), values.argmax(1))
