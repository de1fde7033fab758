"""No call reads or writes outside its buffers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import AttentionOptions, KeyValues, QFormat, reference
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.cpu import harness, suite

FLOAT32 = np.dtype(np.float32)


def assert_refused(match, run, *operands):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jquant's .* kernel: .*{match}"):
        jax.block_until_ready(jax.jit(run)(*operands))


def test_kernels_stop_at_the_end_of_each_buffer(backend, monkeypatch):
    harness.reroute(monkeypatch, harness.run_fenced)
    suite.check_each_kernel(backend)


@pytest.mark.parametrize(
    ("match", "change"),
    [
        ("`codes`", lambda weight: {"shape": (64, 96)}),
        ("`codes`", lambda weight: {"codes": weight.codes.astype(np.int32)}),
        ("`codes`", lambda weight: {"codes": weight.codes[0]}),
        ("`codes`", lambda weight: {"codes": weight.codes[:, :, :2]}),
        ("`scale`", lambda weight: {"scale": weight.scale[:, :2]}),
        ("`scale`", lambda weight: {"format": dataclasses.replace(weight.format, group_size=64)}),
        ("`table`", lambda weight: {"table": weight.table[:8]}),
        ("`table`", lambda weight: {"table": None}),
        ("`zero`", lambda weight: {"format": QFormat(bits=4, group_size=32, zero="point")}),
    ],
)
def test_leaves_must_fit_the_weight(backend, match, change):
    weight = backend.pack(random_weight((37, 96), suite.TABLE))
    weight, x, ids = dataclasses.replace(weight, **change(weight)), np.ones((1, 96), np.float32), np.int32([36])
    assert_refused(match, backend.matmul(x, weight, FLOAT32, True)[0].run, x, weight, None, None)
    assert_refused(match, backend.lookup(weight, ids, FLOAT32)[0].run, weight, ids)


def test_activations_and_bias_must_fit(backend):
    weight, x = backend.pack(random_weight((37, 96), suite.TABLE)), np.ones((1, 96), np.float32)
    run = backend.matmul(x, weight, FLOAT32, True)[0].run
    assert_refused("`x`", run, x[:, :64], weight, None, None)
    assert_refused("`bias`", run, x, weight, None, np.ones(36, np.float32))
    matrix = jnp.ones((96, 8), jnp.bfloat16)
    assert_refused("`weight`", backend.float_matmul(x, matrix, False)[0].run, x, matrix[:90])


@pytest.mark.parametrize("id", [-1, 37])
def test_ids_must_lie_in_the_table(backend, id):
    table, ids = backend.pack(random_weight((37, 96), suite.TABLE)), np.int32([0, id])
    assert_refused("outside the table", backend.lookup(table, ids, FLOAT32)[0].run, table, ids)


def test_experts_must_exist(backend):
    weight, x = backend.pack(random_weight((3, 16, 32), QFormat(bits=8))), np.ones((2, 1, 32), np.float32)
    assert_refused("no such expert", backend.tiled_matmul(x, weight, True)[0].run, x, weight, np.int32([0, 3]))


@pytest.mark.parametrize("may_round", [False, True])
def test_any_routing_gives_each_row_its_experts_product(backend, may_round, monkeypatch):
    """The routings fill the most bands, the fewest and none, and one expert's rows span several chunks."""
    harness.reroute(monkeypatch, harness.run_fenced)
    stack, rng = suite.with_whole_weights(random_weight((7, 21, 1024), suite.INT8)), np.random.default_rng(0)
    x = suite.unharmed_rows(backend.isa, suite.INT8, 567, 1024)[:, None]
    products = np.einsum("mk,enk->men", x[:, 0], np.asarray(reference.dequantize(stack), np.float64))
    weight = backend.pack(stack)
    run = jax.jit(backend.tiled_matmul(x, weight, may_round)[0].run)
    routings = [np.arange(567) % 7, np.minimum(np.arange(567), 6), np.full(567, 3), np.full(567, -1)]
    for experts in [*routings, *(rng.choice(8, 567, p=rng.dirichlet([0.3] * 8)) - 1 for _ in range(8))]:
        (used,) = np.nonzero(experts >= 0)
        actual = np.asarray(run(x, weight, experts.astype(np.int32)))[used, 0]
        np.testing.assert_allclose(actual, products[used, experts[used]], atol=1e-5 * np.abs(products).max())


def test_attention_operands_must_fit(backend):
    queries, cache = checks.normal((1, 1, 6, 64)), KeyValues.zeros(1, 2, 40, 64, jnp.float16)
    run, ends = backend.attention(queries, cache, AttentionOptions(scale=1), None)[0].run, np.int32([40])
    assert_refused("`values`", run, queries, dataclasses.replace(cache, values=cache.values[:, :, :9]), ends, None)
    assert_refused("`ends`", run, queries, cache, np.int32([1, 2]), None)
    assert_refused("must have 3 queries", run, queries[:, :, :4], cache, ends, None)
    new = checks.normal((1, 1, 3, 64))
    assert_refused("`new`", backend.append(cache.keys, new)[0].run, cache.keys, new, ends)
