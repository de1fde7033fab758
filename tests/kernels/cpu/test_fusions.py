import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jquant_kernels import Nonlinearity
from jquant_kernels.rowwise import FunctionName
from tests.kernels.cpu import suite

EXACT = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
}


@pytest.mark.parametrize("function", typing.get_args(FunctionName))
def test_activation_functions(backend, function):
    x = np.float32([[*np.linspace(-12, 12, 4001), -1e30, -200, 200, 1e30, np.nan]])
    actual = jax.jit(backend.activate(x, Nonlinearity(function)).run)(x)
    np.testing.assert_allclose(actual, EXACT[function](x.astype(np.float64)), rtol=4e-7, atol=4e-7)


@pytest.mark.parametrize(("rows", "centered"), [(1, False), (300, True)])
def test_norms(backend, rows, centered):
    suite.check_normalize(backend, rows, centered)


@pytest.mark.parametrize(("pairs", "dtype"), [(0, None), (3, jnp.float32), (20, jnp.float16)])
def test_splitting_heads(backend, pairs, dtype):
    suite.check_split_heads(backend, pairs, dtype)


@pytest.mark.parametrize("rows", [1, 29, 67])
def test_products_with_an_activation_and_a_residual(backend, rows):
    suite.check_fused_matmul(backend, rows)
