"""The kernels as machine code, for each architecture."""

import concurrent.futures
import multiprocessing
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels.gpu import CHIPS, GpuBackend
from tests.kernels import checks
from tests.kernels.gpu import operations
from tests.kernels.gpu.compiler import compile_for
from tests.kernels.gpu.operations import FP8_ROWS, INT4, INT8, INT8_ROWS, LLAMA, TABLE

pytestmark = pytest.mark.gpu_compiler

OTHERS = [architecture for architecture in CHIPS if architecture != "sm_90"]


def compile_candidates(architecture, operation, arguments, keywords, every):
    kernels, operands = operation(GpuBackend(chip=CHIPS[architecture]), *arguments, **keywords)
    programs = {
        kernel.name: compile_for(architecture, kernel.run, *operands) for kernel in kernels[: None if every else 1]
    }
    return [(name, *program.kernels, program.temporary_bytes, program.fusions) for name, program in programs.items()]


@pytest.fixture(scope="module")
def build():
    """Compiles an operation, in a process for each architecture, and checks what must hold for every kernel."""
    pools = {
        architecture: concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        for architecture in CHIPS
    }

    def build(architecture, operation, *arguments, every=False, **keywords):
        built = (
            pools[architecture].submit(compile_candidates, architecture, operation, arguments, keywords, every).result()
        )
        for name, code, _, _ in built:
            assert code.spilled_bytes == 0, name
            assert code.shared_bytes <= CHIPS[architecture].shared_bytes, name
            assert not code.is_serialized, name
            assert max(code.grid[1:]) <= 65535, name
            assert code.uses_tensor_cores == (operation is not operations.lookup), name
        return built

    yield build
    for pool in pools.values():
        pool.shutdown()


def instructions_per_weight(name, code):
    """For each main loop: all of its instructions, copies and barriers included, over the weights of one thread."""
    outputs, step = map(int, re.search(r"n(\d+)k(\d+)", name).groups())
    return sorted(loop.total() / (outputs * step / 128) for loop in code.loops())


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(("format", "limits"), [(INT4, [4]), (TABLE, [4, 4.5])], ids=["int4", "table"])
def test_decode_loop_is_short_and_only_its_shares_are_left_to_xla(build, format, limits, rows):
    """A table has one loop for whole numbers and one for any other entries. Run with `-s` to see the counts."""
    [(name, code, temporary_bytes, fusions)] = build("sm_90", operations.matmul, rows, LLAMA[3], format)
    counts = instructions_per_weight(name, code)
    print(
        f"\n{format} {name}: {[round(count, 2) for count in counts]} instructions a weight, {code.registers} registers"
    )
    assert all(1 < count <= limit for count, limit in zip(counts, limits, strict=True))
    assert (temporary_bytes, fusions) == (4 * rows * LLAMA[3][0] * 4, 1)


@pytest.mark.parametrize(
    ("architecture", "index"),
    [each for index in range(len(checks.FORMATS)) for each in (("sm_90", index), (OTHERS[index % 3], index))],
)
def test_formats(build, architecture, index):
    format = checks.FORMATS[index]
    dtype, scale_dtype = (jnp.bfloat16, jnp.float16)[index % 2], (np.float16, np.float32, jnp.bfloat16)[index % 3]
    rows, shape = (1, 13, 50, 300, 8)[index % 5], (50257, 4544)
    [(_, _, temporary_bytes, _)] = build(
        architecture, operations.matmul, rows, shape, format, dtype, bias=True, scale_dtype=scale_dtype
    )
    # Ragged shapes need padded copies of the activations and the result, but never of the weights.
    assert temporary_bytes < shape[0] * shape[1] // 5


@pytest.mark.parametrize(("architecture", "rows"), [("sm_90", 1), ("sm_90", 2048), ("sm_80", 16)])
def test_every_candidate(build, architecture, rows):
    for name, _, temporary_bytes, _ in build(architecture, operations.matmul, rows, LLAMA[2], INT4, every=True):
        assert temporary_bytes < LLAMA[2][0] * LLAMA[2][1] // 4, name


def test_a_head_of_many_rows_fits_the_launch_grid(build):
    [(_, code, _, _)] = build("sm_90", operations.matmul, 32768, (128256, 4096), INT4)
    assert code.grid[0] > 65535


@pytest.mark.parametrize("rows", [4, 2048])
@pytest.mark.parametrize("format", [TABLE, INT8], ids=str)
@pytest.mark.parametrize("architecture", CHIPS)
def test_default_formats(build, architecture, format, rows):
    [(name, code, temporary_bytes, _)] = build(architecture, operations.matmul, rows, LLAMA[0], format)
    assert ("HGMMA" if architecture == "sm_90" else "HMMA") in code.sass, name
    assert temporary_bytes < LLAMA[0][0] * LLAMA[0][1] // 10


@pytest.mark.parametrize(
    ("architecture", "rows", "format", "rounded", "instruction"),
    [
        *(("sm_90", rows, INT8_ROWS, jnp.int8, "IGMMA") for rows in (4, 2048)),
        *(("sm_90", rows, FP8_ROWS, jnp.float8_e4m3fn, "QGMMA") for rows in (4, 2048)),
        *((architecture, 2048, INT8_ROWS, jnp.int8, "IMMA") for architecture in ("sm_80", "sm_100")),
        ("sm_89", 2048, FP8_ROWS, jnp.float8_e4m3fn, "QMMA"),
        *((architecture, 4, FP8_ROWS, jnp.float8_e4m3fn, "HMMA") for architecture in ("sm_80", "sm_100")),
    ],
)
def test_8_bit_activations(build, architecture, rows, format, rounded, instruction):
    [(_, code, _, _)] = build(architecture, operations.matmul, rows, LLAMA[1], format, rounded=rounded)
    assert instruction in code.sass


@pytest.mark.parametrize("architecture", CHIPS)
def test_experts_and_lookup_copy_no_weights(build, architecture):
    [(_, _, for_experts, _)] = build(architecture, operations.tiled_matmul, 2, (8, 4096, 4096), TABLE)
    [(_, _, for_lookup, _)] = build(architecture, operations.lookup, (50257, 4096), TABLE)
    assert max(for_experts, for_lookup) < 4096 * 4096 // 10


@pytest.mark.parametrize(
    ("head_dim", "cache_dtype", "options"),
    [(64, jnp.float16, {}), (128, jnp.bfloat16, {}), (256, jnp.int8, {"window": 1024, "soft_cap": 50.0})],
)
@pytest.mark.parametrize("architecture", CHIPS)
def test_attention(build, architecture, head_dim, cache_dtype, options):
    [(_, _, temporary_bytes, _)] = build(architecture, operations.attention, head_dim, cache_dtype, **options)
    _, (_, cache, *_) = operations.attention(GpuBackend(), head_dim, cache_dtype)
    assert temporary_bytes < jax.tree.leaves(cache)[0].size // 2
