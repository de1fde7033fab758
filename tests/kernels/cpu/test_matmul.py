import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels
from jquant_kernels import QArray, QFormat
from jquant_kernels.samples import random_weight, relative_error
from tests.kernels import checks
from tests.kernels.cpu import suite
from tests.kernels.cpu.suite import INT8, TABLE


@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
def test_format(backend, format):
    checks.check_matmul(backend, 1, (37, 200), format, jnp.float32)
    if format.kind in ("int", "table"):
        suite.check_exact_rounded_matmul(backend, 2, format)


@pytest.mark.slow
@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
def test_format_in_every_kernel(backend, format):
    suite.check_format(backend, format)
    checks.check_matmul(backend, 3, (37, 200), format, jnp.float32, rounded=jnp.int8)
    checks.check_lookup(backend, 5, (37, 200), format, jnp.float32)


@pytest.mark.parametrize(("rows", "shape"), [(1, (50_257, 70)), (3, (1, 1)), (17, (100, 4544)), (700, (50, 576))])
@pytest.mark.parametrize("may_round", [False, True])
def test_sizes(backend, rows, shape, may_round):
    checks.check_matmul(backend, rows, shape, TABLE, jnp.float32, bias=True, may_round=may_round)


@pytest.mark.parametrize(("dtype", "scale_dtype"), [(jnp.bfloat16, np.float32), (jnp.float16, jnp.bfloat16)])
def test_dtypes(backend, dtype, scale_dtype):
    format = QFormat(bits=4, group_size=64, zero="shift")
    checks.check_matmul(backend, 2, (37, 200), format, dtype, bias=True, scale_dtype=scale_dtype)


@pytest.mark.parametrize(("format", "rounded"), [(INT8, jnp.int8), (TABLE, jnp.int8), (INT8, jnp.float8_e4m3fn)])
def test_activations_that_arrive_as_codes(backend, format, rounded):
    checks.check_matmul(backend, 3, (37, 70), format, jnp.float32, rounded=rounded)


@pytest.mark.parametrize(("tile_rows", "may_round"), [(1, True), (11, True), (2, False)])
def test_experts(backend, tile_rows, may_round):
    checks.check_tiled_matmul(backend, tile_rows, (3, 37, 70), TABLE, jnp.float32, may_round=may_round)


@pytest.mark.parametrize("format", [INT8, TABLE, QFormat(bits=5, group_size=64, zero="shift")], ids=str)
def test_lookup(backend, format):
    checks.check_lookup(backend, 9, (37, 70), format, jnp.float32)


@pytest.mark.parametrize("zero", ["point", "shift"])
def test_zeros_with_huge_inputs(backend, zero):
    suite.check_zeros_with_huge_inputs(backend, zero)


@pytest.mark.parametrize("kind", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"])
def test_every_fp8_code_has_its_value(kind):
    codes = np.arange(256, dtype=np.uint8)[None]
    table = jquant_kernels.pack(QArray.from_codes(codes, np.ones((), np.float32), QFormat(bits=8, kind=kind)), "cpu")
    expected = codes.view(jnp.dtype(kind)).astype(np.float32)
    np.testing.assert_array_equal(jquant_kernels.lookup(table, jnp.array([0])), expected)


def test_precise_rounding_keeps_small_inputs_beside_a_large_one(backend):
    weight, x = random_weight((37, 96), INT8), checks.normal((20, 96)).at[:, 5].set(100)
    packed = jquant_kernels.pack(weight, "cpu")
    kernel = jquant_kernels.explain(packed, 20, activations="precise").kernel
    assert ("inputs=precise" in kernel) == backend.isa.multiplies_pairs
    actual = jquant_kernels.matmul(x, packed, activations="precise")
    assert relative_error(actual, jquant_kernels.matmul(x, weight)) < 1e-4


@pytest.mark.parametrize(("format", "activations"), [(TABLE, "auto"), (INT8, "auto"), (INT8, "precise")])
def test_rounding_keeps_zero_tiny_huge_and_non_finite_rows(format, activations):
    weight = jquant_kernels.pack(random_weight((37, 96), format), "cpu")
    x = np.array(checks.normal((1, 96))) * np.array([1, 0, 2.0**-80, 2.0**100, 1, 1, 1], np.float32)[:, None]
    x[4:, 40] = np.nan, np.inf, -np.inf
    y = np.asarray(jquant_kernels.matmul(x, weight, activations=activations))
    np.testing.assert_array_equal(y[1:4], y[0] * np.array([0, 2.0**-80, 2.0**100], np.float32)[:, None])
    assert not np.isfinite(y[4:]).any()
    below_the_floor = jquant_kernels.matmul(x[:1] * np.float32(2.0**-102), weight, activations=activations)
    assert relative_error(below_the_floor * 2.0**102, y[:1]) < 0.03


def test_a_non_finite_table_gives_non_finite_results():
    table = np.where(np.arange(16) == 3, np.nan, suite.WHOLE_TABLE).astype(np.float32)
    weight = jquant_kernels.pack(dataclasses.replace(random_weight((16, 512), TABLE), table=table), "cpu")
    assert np.isnan(jquant_kernels.matmul(checks.normal((1, 512)), weight)).all()


def test_a_rounded_row_does_not_depend_on_its_batch():
    weight, x = jquant_kernels.pack(random_weight((37, 96), TABLE), "cpu"), checks.normal((7, 96))
    np.testing.assert_array_equal(jquant_kernels.matmul(x, weight)[5:6], jquant_kernels.matmul(x[5:6], weight))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "shape", "dtype"),
    [
        (1, (1100, 4544), jnp.bfloat16),
        (7, (37, 7), jnp.bfloat16),
        (13, (3001, 140), jnp.bfloat16),
        (270, (70, 300), jnp.float16),
    ],
)
def test_float_matrices(backend, rows, shape, dtype, transposed):
    suite.check_float_matmul(backend, rows, shape, dtype, transposed)


@pytest.mark.parametrize("rows", [1, 16])
def test_no_program_holds_a_float_matrix(rows):
    x, packed = checks.normal((rows, 1000)), jquant_kernels.pack(random_weight((2000, 1000), TABLE), "cpu")
    for operation, operands in [
        (jquant_kernels.matmul, (x, packed)),
        (jquant_kernels.lookup, (packed, jnp.arange(rows))),
        (jquant_kernels.float_matmul, (x, jnp.zeros((1000, 2000), jnp.bfloat16))),
    ]:
        memory = jax.jit(operation).lower(*operands).compile().memory_analysis()
        assert memory.temp_size_in_bytes < packed.nbytes / 4


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 9])
def test_float32_matrices(backend, rows, transposed):
    suite.check_float_matmul(backend, rows, (70, 300), jnp.float32, transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_threads_write_their_own_rows_of_a_float_product(backend, transposed):
    x, weight = checks.normal((512, 768)), checks.normal((768, 768), jnp.bfloat16, seed=2)
    expected = np.asarray(x) @ np.asarray(weight.T if transposed else weight, np.float32)
    run = jax.jit(backend.float_matmul(x, weight, transposed)[0].run)
    for _ in range(20):
        np.testing.assert_allclose(run(x, weight), expected, atol=1e-3)


def test_a_few_rows_of_a_float_product_get_the_bits_of_one():
    """A router is such a product, and speculation needs it to agree with single steps."""
    x, weight = checks.normal((15, 300)), checks.normal((300, 8), seed=2)
    first, *others = (jquant_kernels.float_matmul(x[:rows], weight)[0] for rows in (1, 4, 15))
    np.testing.assert_array_equal(others, [first, first])


def test_a_few_rows_of_an_fp8_product_get_the_bits_of_one():
    weight = jquant_kernels.pack(random_weight((37, 96), QFormat(bits=8, kind="float8_e4m3fn")), "cpu")
    x = checks.normal((6, 96))
    np.testing.assert_array_equal(jquant_kernels.matmul(x, weight)[:1], jquant_kernels.matmul(x[:1], weight))
