"""The matrix unit's kernels are compiled on every machine, and run on those that have one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import AttentionOptions, KeyValues, Nonlinearity, reference
from jquant_kernels.cpu import CpuBackend
from jquant_kernels.cpu.codegen import amx, ffi, isa, jit
from jquant_kernels.samples import random_weight, relative_error
from tests.kernels import checks
from tests.kernels.cpu import suite

HAS_TILES = isinstance(isa.host_instruction_sets()[0], isa.Amx)
GATED = Nonlinearity("silu", gated=True)


def test_they_compile_anywhere(monkeypatch):
    backend, names = CpuBackend(isa=isa.Amx("x86_64-unknown-linux-gnu")), []

    def compile_only(handler, operands, results, aliases=None, **attributes):
        assert b"\xc4\xe2\x78\x49\xc0" in jit.compile_object(handler.source(), handler.isa), "no `tilerelease`"
        names.append(type(handler).__name__)
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    monkeypatch.setattr(ffi.Handler, "call_all", compile_only)
    x, weight = checks.normal((16, 32)), backend.pack(random_weight((32, 32), suite.INT8))
    backend.matmul(x, weight, x.dtype, True)[0].run(x, weight, None, None)
    backend.feed_forward(x, weight, weight, Nonlinearity("relu")).run(x, None, x[:, 0] > 0, weight, None, weight, None)
    heads, options = x.reshape(1, 16, 1, 32), AttentionOptions(scale=1, may_round=True)
    cache = KeyValues.of(heads, heads)
    backend.attention(heads, cache, options, None)[0].run(heads, cache, np.int32([16]), None)
    assert names == ["AmxMatmul", "AmxFeedForward", "AmxAttention"]


def test_a_process_that_may_not_use_tiles_takes_vectors(monkeypatch):
    monkeypatch.setattr(amx, "is_permitted", lambda: False)
    assert isa.Amx() not in isa.host_instruction_sets.__wrapped__()


@pytest.mark.parametrize("rows", [16, 17, 49, 600])
def test_whole_numbers_stay_exact(rows):
    """The rows fill half a band, more, and several chunks. A group of three blocks straddles two depths."""
    weight = suite.with_whole_weights(random_weight((70, 1100), dataclasses.replace(suite.TABLE, group_size=96)))
    x = suite.unharmed_rows(isa.host_instruction_sets()[0], suite.TABLE, rows, 1100)
    expected = x.astype(np.float64) @ np.asarray(reference.dequantize(weight), np.float64).T
    assert relative_error(kernels.matmul(x, kernels.pack(weight, "cpu")), expected) < checks.TOLERANCE["float32"]


def test_a_weight_of_zero_ignores_a_huge_input():
    weight, x = suite.with_whole_weights(random_weight((70, 96), suite.INT8)), np.zeros((16, 96), np.float32)
    x[:, 0], weight = 1e4, dataclasses.replace(weight, codes=np.where(np.arange(96), weight.codes, np.uint8(128)))
    assert not np.asarray(kernels.matmul(x, kernels.pack(weight, "cpu"))).any()


def test_a_row_that_is_not_finite_spoils_only_its_own_results():
    weight, x = kernels.pack(random_weight((37, 96), suite.TABLE), "cpu"), np.array(checks.normal((40, 96)))
    expected = np.asarray(kernels.matmul(x, weight))
    x[33:36, 40] = np.nan, np.inf, -np.inf
    actual = np.asarray(kernels.matmul(x, weight))
    assert not np.isfinite(actual[33:36]).any()
    np.testing.assert_array_equal(*(np.delete(each, [33, 34, 35], 0) for each in (actual, expected)))


@pytest.mark.parametrize(("nonlinearity", "biased"), [(GATED, False), (Nonlinearity("gelu"), True)], ids=str)
def test_a_feed_forward_gives_what_its_steps_give(nonlinearity, biased):
    shapes = (544 * nonlinearity.parts, 70), (37, 544)
    up, down = (kernels.pack(random_weight(shape, suite.INT8), "cpu") for shape in shapes)
    x, residual = checks.normal((2, 3, 23, 70)), checks.normal((2, 3, 23, 37), seed=2)
    up_bias, down_bias = (checks.normal(shape[:1], seed=3) if biased else None for shape in shapes)

    def fused(x, residual):
        return kernels.feed_forward(x, up, down, nonlinearity, up_bias=up_bias, down_bias=down_bias, residual=residual)

    def stepwise(x, residual):
        hidden = kernels.matmul(x, up, up_bias)
        return kernels.fused_matmul(hidden, down, down_bias, nonlinearity=nonlinearity, residual=residual)

    assert ("AmxFeedForward" in str(jax.make_jaxpr(fused)(x, residual))) == HAS_TILES
    np.testing.assert_array_equal(jax.vmap(fused)(x, residual), stepwise(x, residual))


def test_a_few_tokens_of_each_row_get_the_bits_of_single_steps():
    weight, x = kernels.pack(random_weight((32, 32), suite.INT8), "cpu"), checks.normal((3, 6, 32))
    stack = kernels.pack(random_weight((1, 32, 32), suite.INT8), "cpu")

    @jax.jit
    def layers(x):
        x = kernels.feed_forward(x, weight, weight, Nonlinearity("identity"), residual=x)
        x = kernels.fused_matmul(x.astype(jnp.float16), weight, nonlinearity=Nonlinearity("relu")).astype(jnp.float32)
        return kernels.expert_matmul(x, stack, jnp.zeros(x.shape[:2], jnp.int32))

    np.testing.assert_array_equal(layers(x), np.concatenate([layers(x[:, [at]]) for at in range(6)], 1))


def test_attention_with_large_scores_and_a_mask_in_the_bias(backend):
    """Scores near 400 differ by a few. The mask hides whole blocks of slots, and the unfilled ones hold NaN."""
    queries, (keys, values) = checks.normal((1, 40, 4, 40)), checks.normal((2, 1, 2, 333, 40), seed=2)
    queries, keys = queries.at[..., 0].set(41.3), keys.at[..., 0].multiply(0.1).at[..., 0].add(50)
    bias = checks.normal((1, 4, 40, 333), seed=3).at[..., :140].set(np.finfo(np.float32).min)
    cache, ends = KeyValues(keys=keys.astype(jnp.float16), values=values.astype(jnp.float16)), np.int32([301])
    options = AttentionOptions(scale=0.2, may_round=True)
    expected = reference.attention(queries, cache, ends, bias, options)
    cache = jax.tree.map(lambda buffer: buffer.at[:, :, 301:].set(jnp.nan), cache)
    actual = backend.attention(queries, cache, options, bias)[0].run(queries, cache, ends, bias)
    assert relative_error(actual, expected) < checks.TOLERANCE["float16"]


def test_packed_attention(backend):
    edges = np.cumsum([0, 3, 70, 1, 190, 9], dtype=np.int32)
    spans = np.stack([edges[:-1], edges[1:]], -1).repeat(np.diff(edges), 0)[None]
    wild = np.random.default_rng(0).choice(np.int32([-(2**31), -1, 3, 200, 2**31 - 1]), spans.shape)
    queries, keys, values = checks.normal((3, 1, edges[-1], 2, 32))
    cache, options = KeyValues.of(keys, values), AttentionOptions(scale=0.3, causal=False, packed=True)
    rounding = dataclasses.replace(options, may_round=True)
    actual, expected = (backend.attention(queries, cache, each, None)[0].run for each in (rounding, options))
    for ends in (spans, wild):
        errors = actual(queries, cache, ends, None) - expected(queries, cache, ends, None)
        assert np.abs(errors).max() < checks.TOLERANCE["float16"]
