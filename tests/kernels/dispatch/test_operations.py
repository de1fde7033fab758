"""The public operations, from NumPy operands to results."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jquant_kernels as kernels
from jquant_kernels import AttentionOptions, KeyValues, OperandError, QFormat, reference
from jquant_kernels.dispatch import fallbacks
from jquant_kernels.samples import random_values, random_weight, relative_error
from tests.kernels.checks import FORMATS, TOLERANCE
from tests.kernels.test_qarray import PORTABLE_ONLY, decoded

INT4 = QFormat(bits=4, group_size=32)
WEIGHT, STACK = random_weight((24, 64), INT4), random_weight((3, 24, 64), INT4)
X = random_values((2, 64), np.float32)
CACHE = KeyValues(keys=random_values((1, 2, 8, 4), np.float32), values=random_values((1, 2, 8, 4), np.float32))
QUERIES, ENDS, OPTIONS = np.ones((1, 1, 4, 4), np.float32), np.array([3]), AttentionOptions(scale=1.0)
BACKENDS = [
    "reference",
    "cpu",
    "gpu",
    "tpu",
    pytest.param("tpu interpreted", marks=pytest.mark.slow),
    pytest.param("gpu interpreted", marks=pytest.mark.gpu_interpreter),
]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Without the interpreter, XLA reads the GPU's and the TPU's layouts here."""
    name, *interpreted = request.param.split()
    with kernels.interpreted() if interpreted else contextlib.nullcontext():
        yield name


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(
    st.sampled_from(FORMATS + PORTABLE_ONLY),
    st.sampled_from(["cpu", "gpu", "tpu"]),
    st.tuples(st.integers(1, 40), st.integers(1, 200)),
    st.lists(st.integers(0, 4), max_size=2),
)
def test_any_shape_multiplies_in_any_layout(format, backend, shape, batch):
    weight = random_weight(shape, format)
    weight = dataclasses.replace(weight, order=np.random.default_rng(0).permutation(shape[1]).astype(np.int32))
    x, bias = random_values((*batch, shape[1]), np.float32), random_values(shape[:1], np.float32)
    actual = kernels.matmul(x, kernels.pack(weight, backend), bias, activations="float")
    np.testing.assert_allclose(actual, x @ decoded(weight).T + bias, atol=2e-5)


@pytest.mark.parametrize(
    ("activations", "format", "largest"),
    [("int8", QFormat(bits=8), 127), ("fp8", QFormat(bits=8, kind="float8_e4m3fn"), 448)],
    ids=["int8", "fp8"],
)
def test_w8a8_rounds_alike_on_every_backend(backend, activations, format, largest):
    # One huge input makes the rounding of the others coarse, and meets weights of zero.
    weight, x = random_weight((24, 128), format), random_values((3, 128), jnp.bfloat16)
    x[:, 0], weight.codes[:, 0] = 60, 128 if activations == "int8" else 0
    wide, matrix, packed = x.astype(np.float32), decoded(weight), kernels.pack(weight, backend)

    def multiply(scale):
        return kernels.matmul(x, packed, activations=activations, input_scale=scale)

    scales = [None, np.float32(0.25), np.array([[0.25], [0.5], [2**-9]], np.float32)]
    for scale, actual in zip(scales, jax.jit(lambda: list(map(multiply, scales)))(), strict=True):
        scale = np.float32(60 / largest) if scale is None else scale
        steps = np.clip(wide / scale, -128 if activations == "int8" else -largest, largest)
        steps = np.rint(steps) if activations == "int8" else steps.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
        assert relative_error(actual, steps * scale @ matrix.T) < TOLERANCE["bfloat16"]
        assert relative_error(actual, wide @ matrix.T) > 2 * TOLERANCE["bfloat16"]


@pytest.mark.parametrize("rows", [2, 13])
def test_each_row_meets_its_expert(backend, rows):
    rng = np.random.default_rng(rows)
    stack = dataclasses.replace(STACK, order=rng.permuted(np.tile(np.arange(64, dtype=np.int32), (3, 1)), axis=1))
    x, experts = random_values((rows, 64), jnp.bfloat16), rng.choice([0, 2], rows)
    expected = [decoded(stack.expert(expert)) @ row for row, expert in zip(x.astype(float), experts, strict=True)]
    experts[0] = 2**32
    actual = np.asarray(kernels.expert_matmul(x, kernels.pack(stack, backend), experts, activations="float"), float)
    assert np.isnan(actual[0]).all()
    assert relative_error(actual[1:], expected[1:]) < TOLERANCE["bfloat16"]


def test_experts_may_be_floats_or_take_rounded_rows():
    matrices, experts = np.stack([decoded(STACK.expert(index)) for index in range(3)]), np.array([2, 0])
    np.testing.assert_allclose(
        kernels.expert_matmul(X, matrices, experts), np.einsum("mnk,mk->mn", matrices[experts], X), atol=1e-5
    )
    step = np.abs(X).max(1, keepdims=True) / 127
    expected = np.einsum("mnk,mk->mn", matrices[experts], np.rint(X / step) * step)
    np.testing.assert_allclose(kernels.expert_matmul(X, STACK, experts, activations="int8"), expected, atol=1e-5)


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
def test_ids_never_wrap_into_the_table(wide):
    table = kernels.pack(WEIGHT)
    with jax.enable_x64(wide):
        for ids in (
            np.array([23, 24, -1, 2**32 + 1, -(2**32)]),
            np.array([23, 2**63 + 1, 2**32, 2**31, 24], np.uint64),
            jnp.array([23, -128, 127, -1, 24], jnp.int8),
        ):
            rows = np.asarray(kernels.lookup(table, ids))
            np.testing.assert_allclose(rows[0], decoded(WEIGHT)[23], rtol=1e-6)
            assert np.isnan(rows[1:]).all()


@pytest.mark.parametrize("wide", [False, True], ids=["32-bit", "64-bit"])
def test_float64_inputs_are_taken(wide):
    with jax.enable_x64(wide):
        actual = kernels.matmul(X.astype(np.float64), kernels.pack(WEIGHT), np.ones(24), activations="float")
        mixed = kernels.attention(QUERIES.astype(np.float64), CACHE, ENDS, OPTIONS)
    assert actual.dtype == mixed.dtype == (np.float64 if wide else np.float32)
    np.testing.assert_allclose(actual, X @ decoded(WEIGHT).T + 1, atol=1e-5)


def test_empty_batches_give_empty_results():
    none = np.zeros(0, np.int32)
    assert kernels.matmul(X[:0], WEIGHT).shape == kernels.expert_matmul(X[:0], STACK, none).shape == (0, 24)
    assert kernels.float_matmul(X[:0], X.T).shape == (0, 2)
    assert kernels.lookup(WEIGHT, none).shape == (0, 64)
    assert kernels.attention(QUERIES[:, :0], CACHE, ENDS, OPTIONS).shape == (1, 0, 4, 4)


def attention_by_loops(queries, keys, values, ends, bias, options):
    result, count = np.zeros(queries.shape), queries.shape[1]
    for b, t, h in np.ndindex(queries.shape[:3]):
        own, shared = ends[b] - count + t, h * keys.shape[1] // queries.shape[2]
        slots = np.arange(max(0, own + 1 - (options.window or 10**6)), own + 1 if options.causal else ends[b])
        scores = options.scale * keys[b, shared, slots] @ queries[b, t, h]
        scores = scores if options.soft_cap is None else options.soft_cap * np.tanh(scores / options.soft_cap)
        weights = np.exp(scores + (0 if bias is None else bias[b, h, t, slots]))
        result[b, t, h] = weights @ values[b, shared, slots] / weights.sum()
    return result


@pytest.mark.parametrize(
    ("options", "has_bias"),
    [({"window": 4}, False), ({"causal": False}, False), ({"soft_cap": 2.0}, True)],
    ids=["window", "bidirectional", "cap-and-bias"],
)
def test_every_plain_form_of_attention_agrees_with_loops(options, has_bias, monkeypatch):
    options, ends = AttentionOptions(scale=0.4, **options), np.array([7, 11], np.int32)
    queries = random_values((2, 7, 4, 8), np.float32)
    keys, values = (random_values((2, 2, 12, 8), np.float32, seed=seed) for seed in (1, 2))
    bias = random_values((2, 4, 7, 12), np.float32, seed=3) if has_bias else None
    monkeypatch.setattr(fallbacks, "_MOST_SCORES", 2 * 4 * 3 * 12)
    forms = [reference.attention, fallbacks.attention]
    if not has_bias:
        forms.append(lambda *operands: fallbacks.jax_attention(*operands, "xla"))
    results = jax.jit(lambda *operands: [form(*operands, options) for form in forms])
    for actual in results(queries, KeyValues(keys=keys, values=values), ends, bias):
        np.testing.assert_allclose(actual, attention_by_loops(queries, keys, values, ends, bias, options), atol=1e-5)


def test_a_long_prefill_never_holds_all_its_scores():
    queries, cache = jax.eval_shape(lambda: (jnp.zeros((1, 8192, 32, 64)), KeyValues.zeros(1, 8, 8192, 64, float)))
    attend = jax.jit(lambda queries, cache: kernels.attention(queries, cache, ENDS, OPTIONS, backend="tpu"))
    all_scores = 32 * 8192 * 8192 * 4
    assert attend.lower(queries, cache).compile().memory_analysis().temp_size_in_bytes < all_scores / 16


def test_an_int8_cache_keeps_what_fits():
    new = random_values((2, 3, 2, 4), np.float32)
    cache = kernels.append(KeyValues.zeros(2, 2, 8, 4, jnp.int8), new, -new, np.array([6, 2**32]))
    keys = np.asarray(cache.keys) * np.asarray(cache.key_scale)[..., None]
    np.testing.assert_allclose(keys[0, :, 6:], new[0, :2].swapaxes(0, 1), atol=0.02)
    assert not keys[0, :, :6].any() and not keys[1].any()


BAD_CALLS = {
    "takes 64 features": lambda: kernels.matmul(X[:, 1:], WEIGHT),
    "x has dtype int32": lambda: kernels.matmul(X.astype(np.int32), WEIGHT),
    "x is a list": lambda: kernels.matmul([1.0] * 64, WEIGHT),
    "expected a QArray": lambda: kernels.matmul(X, X),
    "expected 2 axes": lambda: kernels.matmul(X, STACK),
    "24 outputs": lambda: kernels.matmul(X, WEIGHT, np.ones(1)),
    "Unknown activations": lambda: kernels.matmul(X, WEIGHT, activations="int4"),
    "input_scale needs": lambda: kernels.matmul(X, WEIGHT, input_scale=1.0),
    "one number": lambda: kernels.matmul(X, WEIGHT, activations="int8", input_scale=np.ones(64)),
    "weight has dtype int8": lambda: kernels.float_matmul(X, np.ones((64, 2), np.int8)),
    "expected integers": lambda: kernels.lookup(WEIGHT, np.ones(2)),
    "ids is a list": lambda: kernels.lookup(WEIGHT, [1]),
    "result has dtype int32": lambda: kernels.lookup(WEIGHT, ENDS, np.int32),
    "table has shape": lambda: kernels.lookup(STACK, ENDS),
    "one for each row": lambda: kernels.expert_matmul(X, STACK, ENDS),
    "Unknown backend": lambda: kernels.pack(WEIGHT, "cuda"),
    "Queries of shape": lambda: kernels.attention(QUERIES[:, :, :3], CACHE, ENDS, OPTIONS),
    "ends has shape": lambda: kernels.attention(QUERIES, CACHE, ENDS[0], OPTIONS),
    "bias has shape": lambda: kernels.attention(QUERIES, CACHE, ENDS, OPTIONS, bias=X),
    "int8 with scales": lambda: kernels.attention(QUERIES, jax.tree.map(np.int8, CACHE), ENDS, OPTIONS),
    "do not fit a cache": lambda: kernels.append(CACHE, QUERIES, QUERIES, ENDS),
    "window is 0": lambda: AttentionOptions(scale=1.0, window=0),
    "at least one row": lambda: kernels.explain(WEIGHT, 0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_operands_are_named(message):
    with pytest.raises(OperandError, match=message):
        BAD_CALLS[message]()


def test_experts_of_rows_that_are_not_needed():
    stack, x, experts = kernels.pack(STACK, "cpu"), random_values((13, 64), np.float32), np.arange(13) % 3
    needed = np.arange(13) % 5 > 1

    def loss(x, marks):
        result = kernels.expert_matmul(x, stack, experts, needed=marks)
        return (result**2).sum(where=needed[:, None]), result

    (gradient, result), (whole_gradient, whole) = (jax.grad(loss, has_aux=True)(x, each) for each in (needed, None))
    np.testing.assert_array_equal(result, np.where(needed[:, None], whole, 0))
    np.testing.assert_array_equal(gradient, whole_gradient)


def test_vmap_over_an_empty_batch():
    weight = kernels.pack(WEIGHT, "cpu")
    assert jax.vmap(kernels.matmul, (0, None))(X[None][:0], weight).shape == (0, 2, 24)
    assert jax.vmap(kernels.matmul, (None, None, 0))(X, weight, np.zeros((0, 24), np.float32)).shape == (0, 2, 24)
