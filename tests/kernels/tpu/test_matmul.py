"""The matmul in the TPU interpreter. No shape here is a multiple of its tiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jquant_kernels import QFormat, reference
from jquant_kernels.samples import random_weight
from jquant_kernels.tpu.chip import Chip
from tests.kernels import checks
from tests.kernels.tpu.lowering import on_chip

BF16, F16, F32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
INT8, INT4 = QFormat(bits=8, group_size=32), QFormat(bits=4, kind="table", group_size=32)
UNIFORM = QFormat(bits=4, group_size=128)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def label(value):
    return getattr(value, "__name__", str(value))


@pytest.mark.parametrize(
    ("chip", "rows", "format", "dtype", "scale_dtype"),
    [
        ("v4", 1, INT4, BF16, F16),
        ("v5e", 2, INT4, BF16, BF16),
        ("v5p", 3, INT8, BF16, F16),
        ("v5e", 5, QFormat(bits=4, group_size=128, zero="point"), F16, F32),
        ("v4", 20, QFormat(bits=5, group_size=96, zero="shift"), F32, F16),
        ("v7", 3, QFormat(bits=8, kind="float8_e4m3fn"), BF16, F32),
        slow("v5e", 1, QFormat(bits=8, kind="float8_e5m2", group_size=32), BF16, BF16),
        slow("v4", 3, QFormat(bits=4, zero="point"), BF16, F16),
        slow("v4", 3, QFormat(bits=8, zero="shift"), F16, F16),
        slow("v4", 1, QFormat(bits=3, group_size=256), BF16, F16),
        slow("v4", 2, QFormat(bits=2, group_size=16, zero="shift"), F16, F16),
        slow("v5e", 1, INT4, F16, F16),
    ],
    ids=label,
)
def test_decode(backend, chip, rows, format, dtype, scale_dtype):
    with on_chip(chip):
        checks.check_matmul(backend, rows, (130, 300), format, dtype, bias=True, scale_dtype=scale_dtype)


@pytest.mark.parametrize(
    ("rows", "dtype", "last"), [(1, BF16, 127), slow(20, F32, 127), slow(2, F32, 128), slow(2, F32, 126.5)], ids=label
)
def test_tables_of_whole_numbers_and_near_misses(backend, rows, dtype, last):
    table = np.append(np.arange(-127, 127, 17), last).astype(np.float32)
    weight = dataclasses.replace(random_weight((130, 300), INT4, scale_dtype=F32), table=table)
    x = checks.normal((rows, 300), dtype)
    expected, weight = jax.jit(reference.matmul)(x, weight), checks.packed(backend, weight)
    with on_chip("v6e"):
        kernels = backend.matmul(x, weight, jnp.dtype(dtype), False)
    assert "+bytes" in kernels[0].name
    checks.assert_kernels_agree(kernels, (x, weight, None, None), expected, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
@pytest.mark.parametrize(("rows", "dtype"), [(2, BF16), (9, BF16), (3, F32)], ids=label)
def test_every_format(backend, format, rows, dtype):
    checks.check_matmul(backend, rows, (100, 200), format, dtype)


@pytest.mark.parametrize(
    ("rows", "shape", "format"),
    [(1, (260, 4544), UNIFORM), (530, (130, 1100), INT8), slow(2, (130, 8300), INT4), slow(70, (130, 4544), UNIFORM)],
    ids=str,
)
def test_several_steps_with_a_short_last_one(backend, rows, shape, format):
    checks.check_matmul(backend, rows, shape, format, BF16, bias=True)


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "rows", "format"), [("v6e", 2, INT4), ("v7", 70, INT4), ("v5e", 4, UNIFORM)], ids=str)
def test_every_candidate(backend, chip, rows, format):
    with on_chip(chip):
        checks.check_matmul(backend, rows, (520, 300), format, BF16, every=True)


@pytest.mark.slow
def test_a_vocabulary_of_odd_size(backend):
    checks.check_matmul(backend, 1, (50257, 64), INT8, BF16)


@pytest.mark.parametrize(
    ("chip", "format", "rounded", "dtype"),
    [
        ("v5e", QFormat(bits=8, group_size=128, zero="point"), jnp.int8, F32),
        ("v7", QFormat(bits=8, kind="float8_e4m3fn"), FP8, BF16),
        slow("v4", QFormat(bits=8), jnp.int8, BF16),
        slow("v6e", QFormat(bits=8), jnp.int8, BF16),
        slow("v6e", INT8, jnp.int8, BF16),
        slow("v5e", UNIFORM, jnp.int8, F16),
        slow("v5e", QFormat(bits=8, kind="float8_e4m3fn", group_size=128), FP8, F32),
        slow("v7", QFormat(bits=8, kind="float8_e5m2", group_size=128), FP8, F32),
    ],
    ids=label,
)
def test_rounded_activations(backend, chip, format, rounded, dtype):
    with on_chip(chip):
        checks.check_matmul(backend, 5, (130, 300), format, dtype, bias=True, rounded=rounded)


@pytest.mark.parametrize(
    ("tile_rows", "shape", "format", "dtype"),
    [
        (2, (3, 130, 200), INT4, BF16),
        slow(1, (3, 130, 200), QFormat(bits=8), F16),
        slow(16, (3, 130, 200), QFormat(bits=2, group_size=32, zero="point"), F32),
        slow(128, (3, 130, 1100), INT8, BF16),
    ],
    ids=label,
)
def test_experts(backend, tile_rows, shape, format, dtype):
    checks.check_tiled_matmul(backend, tile_rows, shape, format, dtype)


def test_the_interpreter_reports_a_race(backend, capsys):
    """Shows that the fixture's check can fail: under the kernels' own options, two steps write one block."""

    def kernel(out):
        out[...] = jnp.ones_like(out)

    options = Chip.current(interpret=backend.interpret).call_options("parallel")
    try:
        pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), F32), grid=(2,), **options)().block_until_ready()
        report = capsys.readouterr().out
    except jax.errors.JaxRuntimeError as error:
        report = str(error)
    assert "RACE DETECTED" in report
