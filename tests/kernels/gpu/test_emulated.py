"""The compiled PTX for Ampere, executed instruction by instruction, against the reference.

This covers what the interpreter replaces with twins: the inline PTX, the register layouts, `mma` and `cp.async`.
"""

import concurrent.futures
import dataclasses
import multiprocessing
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels.gpu import CHIPS, GpuBackend, attention, tiles
from jquant_kernels.gpu.target import Target
from jquant_kernels.gpu.tiles import Tiles
from tests.kernels import checks
from tests.kernels.gpu import emulator
from tests.kernels.gpu.compiler import compile_for, targeting
from tests.kernels.gpu.operations import FP8_ROWS, INT4, INT8, INT8_ROWS, TABLE, WHOLE_TABLE

pytestmark = pytest.mark.gpu_compiler

BF16, F16 = jnp.bfloat16, jnp.float16


def run_emulated(check, arguments, keywords, only, is_whole):
    launch, random_weight = Target.launch, checks.random_weight

    def launch_in_emulator(*arguments, out_type, **keywords):
        def call(*inputs):
            [code] = compile_for("sm_80", launch(*arguments, out_type=out_type, **keywords), *inputs).kernels

            def emulate(*inputs):
                outputs = jax.tree.map(lambda shape: np.full(shape.shape, np.nan, shape.dtype), out_type)
                emulator.launch(code, [*map(np.array, inputs), *jax.tree.leaves(outputs)])
                return outputs

            return jax.pure_callback(emulate, out_type, *inputs)

        return call

    def weight(*arguments, **keywords):
        weight = random_weight(*arguments, **keywords)
        return dataclasses.replace(weight, table=WHOLE_TABLE) if is_whole else weight

    with (
        targeting("sm_80"),
        mock.patch.object(Target, "launch", launch_in_emulator),
        mock.patch.object(checks, "random_weight", weight),
        mock.patch.object(attention if check is checks.check_attention else tiles, "candidates", return_value=[only]),
    ):
        check(GpuBackend(chip=CHIPS["sm_80"]), *arguments, **keywords)


@pytest.fixture(scope="module")
def emulated():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def run(check, *arguments, only=None, is_whole=False, **keywords):
            pool.submit(run_emulated, check, arguments, keywords, only, is_whole).result()

        yield run


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        (INT4, BF16, {}),
        (INT8, BF16, {}),
        (TABLE, BF16, {}),
        (TABLE, BF16, {"is_whole": True}),
        (TABLE, F16, {"is_whole": True, "scale_dtype": np.float32}),
        (checks.FORMATS[4], F16, {}),
        (checks.FORMATS[11], BF16, {}),
        (FP8_ROWS, BF16, {}),
        (INT8_ROWS, BF16, {"rounded": jnp.int8}),
    ],
    ids=str,
)
def test_matmul(emulated, format, dtype, options):
    only = Tiles(tokens=16, slabs=2, step=128)
    emulated(checks.check_matmul, 13, (130, 500), format, dtype, bias=True, only=only, **options)


def test_experts_with_split_k(emulated):
    emulated(checks.check_tiled_matmul, 3, (3, 70, 750), INT4, BF16, only=Tiles(tokens=8, slabs=1, step=256, splits=2))


@pytest.mark.parametrize("format", [TABLE, checks.FORMATS[8]], ids=str)
def test_lookup(emulated, format):
    emulated(checks.check_lookup, 4, (130, 300), format, jnp.float32)


@pytest.mark.parametrize(
    ("head_dim", "cache_dtype", "options"),
    [(128, BF16, {}), (64, jnp.int8, {"count": 2, "window": 300, "soft_cap": 5.0})],
    ids=str,
)
def test_attention(emulated, head_dim, cache_dtype, options):
    only = attention.Tiles(splits=2, stages=2)
    emulated(checks.check_attention, [3, 392], 392, 4, 1, head_dim, BF16, cache_dtype, only=only, **options)
