"""Kernels at real sizes lower for each generation, fit its VMEM, and use only what it has."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

import jquant_kernels
from jquant_kernels import AttentionOptions, KeyValues, QFormat
from jquant_kernels.backend import Declined
from jquant_kernels.samples import abstract_weight
from jquant_kernels.tpu import TpuBackend
from tests.kernels import checks
from tests.kernels.tpu.budget import decode_cost
from tests.kernels.tpu.lowering import CHIPS, assert_lowers_within_vmem, kernels_of, lower, on_chip

BACKEND = TpuBackend()
Shape = jax.ShapeDtypeStruct
BF16, F32 = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
INT8, INT4 = QFormat(bits=8, group_size=32), QFormat(bits=4, kind="table", group_size=32)
OPTIONS = AttentionOptions(scale=0.1, window=4096, soft_cap=50.0)


def matmul_case(rows, shape, format, dtype=BF16, rounded=None):
    x, weight = Shape((rows, shape[1]), rounded or dtype), abstract_weight(shape, format, BACKEND.pack)
    x_scale = Shape((rows, 1), F32) if rounded else None
    return BACKEND.matmul(x, weight, dtype, False), (x, weight, x_scale, Shape(shape[:1], dtype))


def experts_case(rows, shape, format, dtype=BF16):
    x, weight = Shape((16, rows, shape[2]), dtype), abstract_weight(shape, format, BACKEND.pack)
    return BACKEND.tiled_matmul(x, weight, False), (x, weight, Shape((16,), jnp.int32))


def lookup_case(count, shape, format, dtype=BF16):
    table, ids = abstract_weight(shape, format, BACKEND.pack), Shape((count,), jnp.int32)
    return BACKEND.lookup(table, ids, dtype), (table, ids)


def attention_case(heads, cache_shape, cache_dtype, dtype=BF16):
    batch, _, _, head_dim = cache_shape
    queries = Shape((batch, 1, heads, head_dim), dtype)
    cache = jax.eval_shape(lambda: KeyValues.zeros(*cache_shape, cache_dtype))
    return BACKEND.attention(queries, cache, OPTIONS, None), (queries, cache, Shape((batch,), jnp.int32), None)


def products(kernel):
    return set(re.findall(r'tpu\.matmul".* : \(vector<\d+x\d+x(\w+)>, vector<\d+x\d+x(\w+)>', kernel.text))


def check(chip, case, *arguments, every=False, **keywords):
    """Lowering accepts dtypes and gathers that a chip lacks, so this looks for them too."""
    with on_chip(chip):
        candidates, operands = case(*arguments, **keywords)
        generation = pltpu.get_tpu_info().generation
    assert len({candidate.name for candidate in candidates}) == len(candidates)
    kernels = []
    for candidate in candidates if every else candidates[:1]:
        (kernel,) = assert_lowers_within_vmem(chip, candidate.run, *operands)
        assert not re.search(r"x(f16|i64|f64|i4|i2)\b", kernel.text)
        for axis, dtype in re.findall(r'dynamic_gather".*array<i32: (\d)>.*-> vector<\d+x\d+x(\w+)>', kernel.text):
            assert generation >= {("1", "i32"): 4, ("1", "f32"): 4, ("0", "f32"): 5, ("0", "i8"): 6}[axis, dtype]
        assert generation in (5, 6) or ("i8", "i8") not in products(kernel)
        kernels.append(kernel)
    return kernels


@pytest.mark.parametrize("chip", CHIPS)
def test_the_default_formats(chip):
    check(chip, matmul_case, 1, (6144, 4096), INT4)
    check(chip, matmul_case, 2048, (4096, 14336), INT8)
    check(chip, lookup_case, 1, (50257, 576), INT4)
    check(chip, attention_case, 16, (4, 2, 8192, 128), jnp.int8)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_every_candidate_and_the_largest_blocks(chip):
    check(chip, matmul_case, 1, (50257, 576), INT4, every=True)
    check(chip, matmul_case, 4096, (16384, 53248), QFormat(bits=8, group_size=128, zero="shift"), F32, every=True)
    check(chip, matmul_case, 8, (28672, 8192), QFormat(bits=2, group_size=128, zero="point"), jnp.dtype(jnp.float16))
    check(chip, matmul_case, 1000, (4672, 4544), INT4)
    check(chip, experts_case, 1, (8, 1536, 2048), INT4)
    check(chip, experts_case, 128, (8, 14336, 4096), INT8, F32)
    check(chip, lookup_case, 2048, (128256, 16384), QFormat(bits=8, group_size=128, zero="shift"), F32)
    check(chip, attention_case, 32, (1, 8, 131072, 128), jnp.bfloat16, every=True)
    check(chip, attention_case, 71, (2, 1, 1500, 64), jnp.bfloat16)
    check(chip, attention_case, 16, (8, 16, 4000, 256), jnp.float32, F32)


@pytest.mark.slow
@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_format(chip, format):
    for rows in (1, 512):
        check(chip, matmul_case, rows, (1536, 576), format)


@pytest.mark.parametrize(
    ("chip", "int8", "fp8"), [("v4", "bf16", "bf16"), ("v5e", "i8", "bf16"), ("v7", "bf16", "f8E4M3FN")]
)
def test_rounded_activations_are_multiplied_natively_where_the_chip_can(chip, int8, fp8):
    for kind, rounded, expected in [("int", jnp.int8, int8), ("float8_e4m3fn", jnp.float8_e4m3fn, fp8)]:
        (kernel,) = check(chip, matmul_case, 512, (4096, 4096), QFormat(bits=8, kind=kind), rounded=rounded)
        assert products(kernel) == {(expected, expected)}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("format", [INT8, QFormat(bits=4, group_size=128)], ids=str)
def test_decode_leaves_the_vector_unit_time_for_60_percent_of_the_bandwidth(chip, format):
    per_weight, share = decode_cost(chip, format)
    assert per_weight > 1
    assert share >= 0.6


def test_without_a_chip_the_kernels_fit_the_smallest():
    x, weight = Shape((2048, 4096), F32), abstract_weight((4096, 4096), INT4, BACKEND.pack)
    (kernel,) = kernels_of(lower(jquant_kernels.matmul, x, weight))
    assert kernel.vmem_bytes <= kernel.vmem_limit <= 16 * 2**20


def every_operation():
    return [
        matmul_case(1, (256, 256), INT4),
        matmul_case(100, (256, 256), QFormat(bits=4, zero="point"), rounded=jnp.int8),
        experts_case(2, (4, 256, 256), INT8),
        lookup_case(2, (256, 256), INT4),
        attention_case(4, (2, 2, 256, 128), jnp.int8),
    ]


def test_64_bit_mode_puts_no_64_bit_number_in_a_kernel():
    with on_chip("v6e"):
        cases = every_operation()
    with jax.enable_x64(True):
        for candidates, operands in cases:
            (kernel,) = assert_lowers_within_vmem("v6e", candidates[0].run, *operands)
            assert not re.search(r"x(i64|f64)\b|-> \(?(i64|f64)", kernel.text)


def test_results_vary_with_their_operands_under_shard_map():
    with on_chip("v5e", {"batch": 2}):
        for candidates, operands in every_operation():
            stacked = jax.tree.map(lambda leaf: Shape((2, *leaf.shape), leaf.dtype), operands)

            def shard(*operands, run=candidates[0].run):
                result = run(*jax.tree.map(lambda leaf: leaf[0], operands))
                assert jax.typeof(result).manual_axis_type.varying == {"batch"}
                return result

            spec = PartitionSpec("batch")
            assert kernels_of(lower(jax.shard_map(shard, in_specs=spec, out_specs=spec), *stacked))


def test_what_cannot_fit_is_declined():
    with pytest.raises(Declined, match="VMEM"):
        experts_case(2**14, (2, 256, 256), INT8)
    with pytest.raises(Declined, match="scalar memory"):
        lookup_case(2**18, (256, 256), INT8)
    with pytest.raises(Declined, match="VMEM"):
        attention_case(1, (1, 1, 256, 2**14), jnp.float32)


def test_the_vmem_check_counts_the_lowered_shapes_and_can_fail():
    def copy(x):
        def kernel(source, out, scratch):
            out[...] = source[...]

        limit = pltpu.CompilerParams(vmem_limit_bytes=2**20)
        return pl.pallas_call(kernel, x, scratch_shapes=[pltpu.VMEM((1, 1), F32)], compiler_params=limit)(x)

    (kernel,) = assert_lowers_within_vmem("v4", copy, np.zeros((32, 256), BF16))
    assert kernel.vmem_bytes == 2 * 2 * (32 * 256 * 2) + 4096
    with pytest.raises(AssertionError, match="does not fit"):
        assert_lowers_within_vmem("v4", copy, Shape((512, 256), F32))
