"""What every supported version of JAX can check: the choice of kernels, and their lowering for Hopper."""

import itertools
import json
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels
from benchmarks.accelerator import jobs, plan
from jquant_kernels import reference
from jquant_kernels.backend import Declined
from jquant_kernels.dispatch import table
from jquant_kernels.gpu import CHIPS, Chip, GpuBackend
from jquant_kernels.gpu.target import chip_of
from jquant_kernels.samples import abstract_weight
from tests.kernels import checks
from tests.kernels.gpu import operations
from tests.kernels.gpu.operations import FP8_ROWS, INT4, INT8, INT8_ROWS, LLAMA, TABLE, Shape

BACKEND = GpuBackend(chip=CHIPS["sm_90"])


def assert_lowers(function, *operands):
    assert "mosaic_gpu" in jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


def assert_best_lowers(kernels, operands):
    assert_lowers(kernels[0].run, *operands)


@pytest.mark.parametrize(("index", "format"), list(enumerate(checks.FORMATS)), ids=str)
def test_every_format_lowers(index, format):
    dtype, scale_dtype = (jnp.bfloat16, jnp.float16)[index % 2], (np.float16, np.float32, jnp.bfloat16)[index % 3]
    rows = (1, 13, 50, 700, 8)[index % 5]
    assert_best_lowers(
        *operations.matmul(BACKEND, rows, (4544, 576), format, dtype, bias=True, scale_dtype=scale_dtype)
    )


@pytest.mark.parametrize("rows", [1, 2048])
def test_every_candidate_lowers_and_has_its_own_name(rows):
    kernels, operands = operations.matmul(BACKEND, rows, LLAMA[1], INT4)
    assert 4 <= len({kernel.name for kernel in kernels}) == len(kernels) <= 9
    for kernel in kernels:
        assert_lowers(kernel.run, *operands)


@pytest.mark.parametrize(
    ("format", "rounded", "is_native"),
    [(INT8_ROWS, jnp.int8, True), (FP8_ROWS, jnp.float8_e4m3fn, True), (INT8, jnp.int8, False)],
)
def test_8_bit_activations_lower(format, rounded, is_native):
    kernels, operands = operations.matmul(BACKEND, 3, (576, 576), format, rounded=rounded)
    assert ("w8a8" in kernels[0].name) == is_native
    assert_best_lowers(kernels, operands)


def test_int8_sums_that_could_overflow_are_kept_in_float32():
    kernels, _ = operations.matmul(BACKEND, 1, (64, 2**17), INT8_ROWS, rounded=jnp.int8)
    assert "w8a8" not in kernels[0].name


@pytest.mark.parametrize("x64", [False, True])
def test_the_other_operations_lower(x64):
    with jax.enable_x64(x64):
        assert_best_lowers(*operations.tiled_matmul(BACKEND, 4, (8, 576, 576), TABLE))
        assert_best_lowers(*operations.lookup(BACKEND, (50257, 576), TABLE))
        assert_best_lowers(*operations.lookup(BACKEND, (50257, 768), checks.FORMATS[9], jnp.float32))
        assert_best_lowers(*operations.attention(BACKEND, 128, jnp.bfloat16))
        assert_best_lowers(*operations.attention(BACKEND, 256, jnp.int8, count=2, window=100, soft_cap=30.0))


def test_the_public_matmul_reaches_the_kernel_under_vmap_and_grad():
    def loss(x, weight):
        return jax.vmap(jquant_kernels.matmul, (0, None))(x, weight).astype(jnp.float32).sum()

    weight = abstract_weight((128, 256), INT4, BACKEND.pack)
    assert_lowers(jax.value_and_grad(loss), Shape((3, 2, 256), jnp.bfloat16), weight)


@pytest.mark.parametrize("shape", LLAMA, ids=str)
@pytest.mark.parametrize("rows", [1, 16])
def test_decode_fills_the_cores_without_clusters(rows, shape):
    [best, *others], _ = operations.matmul(BACKEND, rows, shape, TABLE)
    assert re.fullmatch(r"wgmma-decode-m\d+n64k256-stages\d(-split4)?-pdl", best.name)
    assert ("split" in best.name) == (shape[0] // 64 < CHIPS["sm_90"].cores)
    assert any("cluster" in kernel.name for kernel in others)


def test_the_shipped_table_names_kernels_that_are_on_offer():
    """An entry that a change to the tiles has outdated would be passed over in silence."""
    offered = {}
    for job in plan.tunings(plan.LLAMA_3_8B):
        with (
            mock.patch.object(jobs, "_own", return_value="gpu"),
            mock.patch.object(jquant_kernels, "pack", BACKEND.pack),
        ):
            call = job.run.args[0]()
        offered[call.key.replace("cpu ", "gpu ")] = [kernel.name for kernel in call.candidates(BACKEND)]
    entries = json.loads(table.SHIPPED_PATH.read_text())["NVIDIA H100 80GB HBM3"]
    assert entries and not {key: name for key, name in entries.items() if name not in offered[key]}


@pytest.mark.parametrize("start", [-1, 0, 7, 8])
def test_one_token_is_appended_head_by_head(start):
    buffer, new = checks.normal((1, 3, 8, 16), jnp.float16), 1e5 * checks.normal((1, 1, 3, 16), seed=2)
    [kernel], starts = BACKEND.append(buffer, new), jnp.int32([start])
    np.testing.assert_array_equal(kernel.run(buffer, new, starts), reference.append(buffer, new, starts), strict=True)


@pytest.mark.parametrize(
    ("ask", "reason"),
    [
        (lambda: operations.matmul(BACKEND, 1, (64, 64), INT4, jnp.float32), "not float32"),
        (lambda: operations.attention(BACKEND, 64, jnp.bfloat16, count=100), "for decoding"),
        (lambda: operations.attention(BACKEND, 64, jnp.bfloat16, bias=Shape((2, 32, 1, 4096), jnp.float32)), "no bias"),
        (lambda: operations.attention(BACKEND, 64, jnp.bfloat16, capacity=100), "capacity of 100"),
        (lambda: operations.attention(BACKEND, 64, jnp.bfloat16, batch=10_000), "CUDA's grid"),
        (lambda: operations.attention(BACKEND, 80, jnp.int8), "head_dim 80"),
        (lambda: operations.attention(BACKEND, 64, jnp.float32), "not float32"),
        (lambda: chip_of(types.SimpleNamespace(platform="gpu", compute_capability="gfx942")), "AMD"),
        (
            lambda: operations.lookup(GpuBackend(chip=Chip(capability=(7, 5), cores=40, shared_bytes=1)), (8, 8), INT4),
            "Ampere",
        ),
    ],
)
def test_declines_with_the_reason(ask, reason):
    with pytest.raises(Declined, match=reason):
        ask()


def test_the_chip_is_the_device_or_else_an_h100():
    facts = {"compute_capability": "8.9", "core_count": 58, "shared_memory_per_block_optin": 101376}
    assert chip_of(types.SimpleNamespace(platform="gpu", **facts)) == CHIPS["sm_89"]
    assert chip_of(jax.devices("cpu")[0]) == CHIPS["sm_90"]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100"])
def test_other_chips_use_mma(architecture):
    backend = GpuBackend(chip=CHIPS[architecture])
    assert operations.matmul(backend, 1, (64, 64), INT4)[0][0].name.startswith("mma-")


def test_each_kernel_is_interpreted():
    backend = GpuBackend(interpret=True)
    checks.check_lookup(backend, 3, (70, 200), TABLE, jnp.float32)
    checks.check_matmul(backend, 3, (70, 200), TABLE, jnp.bfloat16, bias=True)
    checks.check_attention(backend, [70], 72, 2, 1, 64, jnp.bfloat16, jnp.int8)


@pytest.mark.parametrize("architecture", CHIPS)
def test_the_first_guess_keeps_partial_sums_small_beside_the_weights(architecture):
    backend = GpuBackend(chip=CHIPS[architecture])
    for rows, (outputs, inputs) in itertools.product((1, 16, 64, 128, 256, 1024), ((576, 1536), (4096, 4096))):
        [best, *_], _ = operations.matmul(backend, rows, (outputs, inputs), operations.TABLE)
        splits = re.search(r"-split(\d+)", best.name)
        assert (int(splits[1]) if splits else 0) * rows * 4 <= inputs // 2 // 4, (rows, best.name)
