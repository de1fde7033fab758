"""The small kernels of a chained program against the reference, in Pallas' GPU interpreter."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import KeyValues, Nonlinearity, Normalization, Rotation, chained_jit, reference
from jquant_kernels.dispatch import calls, fusions, selfcheck
from jquant_kernels.dispatch.selfcheck import Trial
from jquant_kernels.gpu import GpuBackend, tiles
from jquant_kernels.gpu.tiles import Tiles
from jquant_kernels.rowwise import FunctionName
from jquant_kernels.samples import random_weight, relative_error
from tests.kernels.checks import normal
from tests.kernels.gpu.operations import INT4

pytestmark = pytest.mark.gpu_interpreter

BF16, F16, F32 = map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))


def run(function, *operands, launches):
    """The result of a chained program, which must hold the kernels named in `launches`."""
    with kernels.interpreted():
        program = chained_jit(function)
        text = str(program.trace(*operands).jaxpr)
        assert [name for name in launches if f"jquant_{name}" not in text] == []
        return jax.block_until_ready(program(*operands))


def assert_rounded(actual, expected, dtype):
    assert actual.dtype == dtype
    step = max(float(jnp.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(actual.astype(F32), expected.astype(F32), rtol=step, atol=1e-5)


@pytest.mark.parametrize(("width", "centered", "given", "dtype"), [(640, True, F32, F16), (1024, False, BF16, F32)])
def test_norm(width, centered, given, dtype):
    x, bias = normal((3, width), given) + 5, normal((width,), seed=2) if centered else None
    norm = Normalization(scale=normal((width,), given, seed=1), bias=bias, epsilon=0.01, centered=centered)
    actual = run(lambda x, norm: kernels.normalize(x, norm, dtype=dtype, backend="gpu"), x, norm, launches=["norm"])
    assert_rounded(actual, reference.normalize(x, norm), dtype)


@pytest.mark.parametrize("function", typing.get_args(FunctionName))
def test_activation(function):
    nonlinearity = Nonlinearity(function, gated=function.startswith(("s", "g")))
    x = 3 * normal((2, 144 if "tanh" in function else 1024), BF16)
    actual = run(lambda x: kernels.activate(x, nonlinearity, dtype=BF16, backend="gpu"), x, launches=["activate"])
    assert_rounded(actual, reference.activate(x, nonlinearity), BF16)


@pytest.mark.parametrize(
    ("head_dim", "pairs", "cache_dtype"), [(128, 64, BF16), (80, 16, F16), (32, 16, F32), (64, 0, BF16)]
)
def test_heads_are_turned_and_written_where_they_fit(head_dim, pairs, cache_dtype):
    heads = normal((4, 2, 5, head_dim), BF16).at[0, 0, -1, 0].set(1e6)
    rotation = Rotation(*normal((2, 4, 2, pairs), seed=1)) if pairs else None
    cache = KeyValues.of(*normal((2, 4, 9, 2, head_dim), cache_dtype, seed=2))
    operands = (rotation, cache, jnp.int32([3, 8, -1, 2**31 - 1]))
    actual = run(lambda *each: kernels.split_heads(heads, 2, *each, backend="gpu"), *operands, launches=["heads"])
    expected = kernels.split_heads(heads, 2, *operands, backend="reference")
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(F32), theirs.astype(F32), rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(("rows", "splits", "has_residual"), [(1, 3, True), (11, 2, False), (3, 1, True)])
def test_shares_and_the_residual_are_added_up(rows, splits, has_residual, monkeypatch):
    monkeypatch.setattr(tiles, "candidates", lambda _: [Tiles(tokens=16, slabs=1, step=128, splits=splits)])
    weight, x = random_weight((192, 384), INT4), normal((rows, 384), BF16)
    residual = normal((rows, 192), seed=1) if has_residual else None
    operands = (x, kernels.pack(weight, "gpu"), residual)
    actual = run(lambda x, w, r: kernels.fused_matmul(x, w, residual=r), *operands, launches=["matmul", "sum"])
    assert actual.dtype == (F32 if has_residual else BF16)
    assert relative_error(actual - (residual if has_residual else 0), reference.matmul(x, weight)) < 1e-2


@pytest.mark.parametrize(("count", "heads", "head_dim"), [(1, 4, 128), (3, 6, 80)])
def test_attention_merges_its_splits(count, heads, head_dim):
    queries, cache = normal((2, count, heads, head_dim), BF16), KeyValues.of(*normal((2, 2, 192, 2, head_dim), BF16))
    ends, options = jnp.int32([3, 170]), kernels.AttentionOptions(scale=0.1)
    actual = run(
        lambda *each: kernels.attention(*each, options, backend="gpu"), queries, cache, ends, launches=["merge"]
    )
    assert relative_error(actual, reference.attention(queries.astype(F32), cache, ends, None, options)) < 1e-2


def test_the_self_check_passes_the_small_kernels_and_finds_a_norm_without_statistics(monkeypatch):
    checked = []
    monkeypatch.setattr(fusions, "is_on_hardware", lambda _: True)
    monkeypatch.setattr(selfcheck, "fault", lambda call, kernel: checked.append(call.abstract()))

    def block(x, norm, rotation, cache):
        x = kernels.activate(kernels.normalize(x, norm, dtype=BF16, backend="gpu"), Nonlinearity("relu"), backend="gpu")
        return kernels.split_heads(
            x.astype(BF16).reshape(1, 1, 16, 64), 2, rotation, cache, jnp.int32([0]), backend="gpu"
        )

    norm = Normalization(scale=normal((1024,)), epsilon=1e-5, centered=False)
    operands = normal((1, 1024)), norm, Rotation(*normal((2, 1, 1, 32))), KeyValues.zeros(1, 2, 8, 64, F32)
    with kernels.interpreted():
        chained_jit(block).trace(*operands)
        assert [Trial(call).fault(chained_jit(call.kernel.run)) for call in checked] == [None] * 3
        assert "disagrees" in Trial(checked[0]).fault(lambda x, norm: (x * norm.scale).astype(BF16))


def test_the_self_check_finds_a_residual_that_is_left_out():
    operands = (
        normal((2, 256), BF16),
        kernels.pack(random_weight((128, 256), INT4), "gpu"),
        None,
        None,
        normal((2, 128)),
    )
    call = calls.Matmul(backend="gpu", operands=operands, dtype=BF16)
    product, trial = call.candidates(GpuBackend(interpret=True))[0].run, Trial(call)
    assert trial.fault(chained_jit(product)) is None
    assert "disagrees" in trial.fault(chained_jit(lambda *each: product(*each[:4], 0 * each[4])))


def test_heads_are_left_to_xla_under_shard_map():
    def split(heads, cache):
        return kernels.split_heads(heads, 1, None, cache, jnp.int32([2]), backend="gpu")

    operands = normal((2, 1, 3, 64), BF16), KeyValues.zeros(2, 1, 8, 64, BF16)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    operands = jax.device_put(operands, jax.NamedSharding(mesh, jax.P("data")))
    _, cache = run(
        jax.shard_map(split, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")), *operands, launches=[]
    )
    np.testing.assert_array_equal(np.asarray(cache.values)[:, 0, 2], np.asarray(operands[0])[:, 0, 2])
