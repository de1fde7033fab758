import jax.numpy as jnp
import pytest

from jquant_kernels import QFormat
from tests.kernels import checks

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("count", "shape", "format", "dtype"),
    [
        (3, (300, 576), QFormat(bits=4, kind="table", group_size=32), "bfloat16"),
        (2, (300, 200), QFormat(bits=8, zero="point"), "float32"),
        pytest.param(1, (130, 4544), QFormat(bits=8, group_size=128), "float16", marks=SLOW),
        pytest.param(131, (300, 100), QFormat(bits=4, group_size=32), "float32", marks=SLOW),
        *(pytest.param(2, (130, 200), format, "float32", marks=SLOW) for format in checks.FORMATS),
    ],
    ids=str,
)
def test_lookup(backend, count, shape, format, dtype):
    checks.check_lookup(backend, count, shape, format, jnp.dtype(dtype), every=True)
