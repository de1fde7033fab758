"""Checks that the CPU tests share. Sizes are ragged on purpose."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels import (
    AttentionOptions,
    KeyValues,
    Nonlinearity,
    Normalization,
    QFormat,
    Rotation,
    reference,
    split_heads,
)
from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.isa import Amx
from jquant_kernels.cpu.layout import step_columns
from jquant_kernels.cpu.matmul import Matmul
from jquant_kernels.cpu.weights import Encoding
from jquant_kernels.samples import random_weight, relative_error
from tests.kernels import checks

INT8 = QFormat(bits=8, group_size=32)
TABLE = QFormat(bits=4, kind="table", group_size=32)
WHOLE_TABLE = np.array([-127, -100, -80, -61, -45, -30, -17, -5, 4, 15, 28, 43, 60, 79, 101, 127], np.float32)


def check_float_matmul(backend, rows, shape, dtype, transposed):
    x, weight = checks.normal((rows, shape[1])), checks.normal(shape if transposed else shape[::-1], dtype, seed=2)
    expected = np.asarray(x, np.float64) @ np.asarray(weight.T if transposed else weight, np.float64)
    checks.assert_kernels_agree(backend.float_matmul(x, weight, transposed), (x, weight), expected, jnp.float32)


def check_append(backend, dtype):
    buffer, new = checks.normal((5, 2, 9, 20), dtype), 30 * checks.normal((5, 3, 2, 20), seed=2)
    new = new.at[0, 0, 0, 0].set(100 if dtype == jnp.int8 else 1e6)
    starts = jnp.array([0, 7, -2, 2**31 - 4, -(2**31)], jnp.int32)
    actual = jax.jit(backend.append(buffer, new)[0].run)(buffer, new, starts)
    np.testing.assert_array_equal(actual, jax.jit(reference.append)(buffer, new, starts), strict=True)


def with_whole_weights(weight):
    """Its weights are 8-bit whole numbers times powers of two, which bfloat16 holds exactly."""
    scale = np.exp2(np.round(np.log2(np.abs(weight.scale)))).astype(weight.scale.dtype)
    return dataclasses.replace(weight, scale=scale, table=None if weight.table is None else WHOLE_TABLE)


def check_feed_forward(backend, rows, gated, biased):
    """More than one depth of blocks, and a last band that is partly filled."""
    nonlinearity, formats = Nonlinearity("gelu", gated), (TABLE, QFormat(bits=4, group_size=96, zero="shift"))
    up, down = map(random_weight, ((544 * nonlinearity.parts, 70), (37, 544)), formats)
    x, residual = checks.normal((rows, 70)), checks.normal((rows, 37), seed=2) if biased else None
    up_bias, down_bias = (checks.normal(each.shape[:1], seed=3) if biased else None for each in (up, down))
    hidden = reference.activate(reference.matmul(x, up, None, up_bias), nonlinearity)
    expected = reference.matmul(hidden, down, None, down_bias) + (residual if biased else 0)
    up, down = (checks.packed(backend, each) for each in (up, down))
    run = jax.jit(backend.feed_forward(x, up, down, nonlinearity).run)
    actual = run(x, residual, None, up, up_bias, down, down_bias)
    assert relative_error(actual, expected) < checks.TOLERANCE["bfloat16"]
    check_skipped_rows(lambda x, needed: run(x, residual, needed, up, up_bias, down, down_bias), x, actual)


def check_skipped_rows(run, x, whole):
    """Needed rows keep their very bits, whatever the others hold."""
    some = np.random.default_rng(0).random(len(x)) < 0.6
    for needed in (some, np.arange(len(x)) == len(x) - 1, np.zeros_like(some), np.ones_like(some)):
        actual = run(np.where(needed[:, None], x, np.nan), needed)
        np.testing.assert_array_equal(actual, np.where(needed[:, None], whole, 0))


def unharmed_rows(isa, format, rows, columns, largest=127):
    """Rounding loses nothing of whole numbers if they reach the largest code in each block, or in each run's sum."""
    random = np.random.default_rng(0)
    shared = {"isa": isa, "encoding": Encoding.of(random_weight((1, 32), format)), "height": 1, "width": 1}
    if largest != 127 or (run := Matmul(inputs="rounded", **shared).coding.run) is None:
        x = random.integers(-largest, largest + 1, (rows, columns)).astype(np.float32)
        x[:, ::32] = largest
        return x
    # `[blocks, runs, halves, inputs]`, of which one is the largest and the others have the other sign.
    shape, largest = (rows, -(-columns // 32), 8 // run, 2, 2 * run), 128 - run
    sums = -random.integers(0, largest // (2 * run - 1) + 1, shape)
    sums[..., 0] = largest
    sums = (sums * random.choice([-1, 1], (*shape[:-1], 1))).reshape(*shape[:-1], run, 2).swapaxes(-3, -2)
    x = sums.reshape(rows, -1, 32)[..., step_columns(format.bits).ravel().argsort()].reshape(rows, -1)
    return x[:, :columns].astype(np.float32)


def check_exact_rounded_matmul(backend, rows, format, may_round=True):
    weight = random_weight((37, 96), format)
    if format.kind == "table":
        weight = dataclasses.replace(weight, table=WHOLE_TABLE)
    x = unharmed_rows(backend.isa, format, rows, 96, 32767 if may_round == "int16" else 127)
    expected = x.astype(np.float64) @ np.asarray(jax.jit(reference.dequantize)(weight), np.float64).T
    weight = checks.packed(backend, weight)
    kernels = backend.matmul(x, weight, np.dtype(np.float32), may_round)
    checks.assert_kernels_agree(kernels, (x, weight, None, None), expected, jnp.float32)


def check_rounded_sums_stay_in_range(backend, format):
    """The largest weights, times inputs of one sign. Among so many, some all round away from zero."""
    weight = random_weight((2, 32), format)
    codes = np.repeat(np.array([[255], [0]], np.uint8), weight.codes.shape[1], axis=1)
    table = WHOLE_TABLE if format.kind == "table" else None
    weight = dataclasses.replace(weight, codes=codes, scale=np.full((2, 1), 2.0**-14, np.float16), table=table)
    random = np.random.default_rng(0)
    alike = random.uniform(0.9, 1, (500, 32))
    x = np.concatenate([alike, random.random((30, 32)) ** 4, np.full((1, 32), 3e38)])
    x = np.concatenate([x, -x]).astype(np.float32)
    expected = x.astype(np.float64) @ np.asarray(reference.dequantize(weight), np.float64).T
    weight = checks.packed(backend, weight)
    run = jax.jit(backend.matmul(x, weight, np.dtype(np.float32), "int8")[0].run)
    np.testing.assert_allclose(run(x, weight, None, None), expected, rtol=0.06)


def check_zeros_with_huge_inputs(backend, zero):
    """The inputs' sum is past float32, but their product with the weights is not."""
    weight = random_weight((2, 32), QFormat(bits=4, group_size=32, zero=zero))
    weight = dataclasses.replace(weight, scale=np.full((2, 1), 2.0**-14, np.float16))
    if zero == "shift":
        weight = dataclasses.replace(weight, zero=np.full((2, 1), 2.0**-12, np.float16))
    x = np.float32([[3e38] * 32, [-3e38] * 32])
    expected = x.astype(np.float64) @ np.asarray(reference.dequantize(weight), np.float64).T
    weight = checks.packed(backend, weight)
    run = jax.jit(backend.matmul(x, weight, np.dtype(np.float32), "int8")[0].run)
    np.testing.assert_allclose(run(x, weight, None, None), expected, rtol=1e-4)


def check_extreme_bytes(backend):
    """The largest products, which saturate a sum of two in 16 bits."""
    codes = np.repeat(np.array([[255], [0]], np.uint8), 64, axis=1)
    weight = dataclasses.replace(random_weight((2, 64), INT8), codes=codes, scale=np.ones((2, 2), np.float16))
    x, weight = np.repeat(np.array([[-128], [127]], np.int8), 64, axis=1), checks.packed(backend, weight)
    run = backend.matmul(x, weight, np.dtype(np.float32), False)[0].run
    actual = jax.jit(run)(x, weight, np.ones((2, 1), np.float32), None)
    np.testing.assert_array_equal(actual, 64 * np.outer([-128, 127], [127, -128]))


def check_rounded_attention(backend, **options):
    """Slots differ in size by far more than 16 bits span. Equal ones give the largest sums that there can be."""
    queries, (keys, values) = 2 * checks.normal((3, 67, 4, 32)), checks.normal((2, 3, 2, 257, 32), seed=2)
    values = values.at[0, :, ::2].multiply(1e-6).at[0, :, 5].set(0).at[1].multiply(1e6)
    cache = KeyValues(keys=keys.at[2].set(-1), values=values.at[2].set(jnp.arange(32) == 3))
    queries, ends = queries.at[2].set(1).at[0, 0].set(0), np.int32([257, 131, 200])
    options = AttentionOptions(scale=0.2, may_round=True, **options)
    (kernel,) = backend.attention(queries, cache, options, None)
    assert ("Tiled" in kernel.name) == (not backend.isa.multiplies_pairs)
    actual, expected = (
        jax.jit(run)(queries, cache, ends, None)
        for run in (kernel.run, functools.partial(reference.attention, options=options))
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert relative_error(ours, theirs) < checks.TOLERANCE["float16"]


def check_normalize(backend, rows, centered):
    # A mean far from zero loses a variance that is summed in one pass.
    x, bias = checks.normal((rows, 70)) + 20, checks.normal((70,), seed=2) if centered else None
    norm = Normalization(scale=checks.normal((70,), seed=1), bias=bias, epsilon=0.01, centered=centered)
    actual = jax.jit(backend.normalize(x, norm).run)(x, norm)
    np.testing.assert_allclose(actual, jax.jit(reference.normalize)(x, norm), atol=3e-5)


def check_split_heads(backend, pairs, dtype):
    heads = checks.normal((5, 3, 7, 40)).at[0, 0, -1, 0].set(1e6)
    rotation = Rotation(*checks.normal((2, 5, 3, pairs), seed=1)) if pairs else None
    cache, starts = None, None
    if dtype is not None:
        cache = KeyValues.of(*checks.normal((2, 5, 9, 2, 40), dtype, seed=2))
        starts = jnp.array([0, 7, -2, 2**31 - 4, -(2**31)], jnp.int32)
    actual = jax.jit(backend.split_heads(heads, 2, rotation, cache).run)(heads, rotation, cache, starts)
    expected = split_heads(heads, 2, rotation, cache, starts, backend="reference")
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=float(jnp.finfo(theirs.dtype).eps), atol=1e-6, strict=True)


def check_fused_matmul(backend, rows):
    """Its steps, each by the backend's own kernel, round the same values alike."""
    weight, gated = checks.packed(backend, random_weight((37, 96), INT8)), Nonlinearity("gelu", gated=True)
    x, residual, bias = (checks.normal(shape, seed=3) for shape in ((rows, 192), (rows, 37), (37,)))
    hidden = jax.jit(backend.activate(x, gated).run)(x)
    np.testing.assert_allclose(hidden, reference.activate(x, gated), atol=3e-6)
    product = jax.jit(backend.matmul(hidden, weight, np.dtype(np.float32), True)[0].run)(hidden, weight, None, bias)
    run = jax.jit(backend.fused_matmul(x, weight, gated, True).run)
    actual = run(x, residual, None, weight, bias)
    np.testing.assert_allclose(actual, residual + product, atol=1e-6 * np.abs(product).max())
    # A single band has nothing to skip.
    if rows > (amx.SIDE if backend.rounds_to_bfloat16(weight, rows, 1) else backend.isa.tile[0]):
        check_skipped_rows(lambda x, needed: run(x, residual, needed, weight, bias), x, actual)


def check_packed_attention(backend, lengths, **options):
    """Each sequence gives what it gives alone. Spans may come in any order, and an empty one gives zeros."""
    edges = np.cumsum([0, *lengths], dtype=np.int32)
    spans = np.stack([edges[:-1], edges[1:]], -1).repeat(lengths, 0)[None]
    queries, keys, values = checks.normal((3, 1, edges[-1], 2, 22))
    cache, alone = KeyValues.of(keys, values), AttentionOptions(scale=0.3, **options)
    owner, slots = spans[0, :, 0], np.arange(edges[-1])
    mask = (owner[:, None] == owner) & reference.visible(slots, slots, alone)
    expected = reference.masked_attention(queries, cache.keys, cache.values, mask[None], alone, None)
    packed = dataclasses.replace(alone, packed=True)
    run = jax.jit(backend.attention(queries, cache, packed, None)[0].run)
    np.testing.assert_allclose(run(queries, cache, spans, None), expected, atol=1e-5)
    np.testing.assert_allclose(reference.attention(queries, cache, spans, None, packed), expected, atol=1e-5)
    wild = np.random.default_rng(0).choice(np.array([-(2**31), -1, 3, 2**31 - 1], np.int32), spans.shape)
    empty_last = np.where(slots[:, None] < edges[-2], spans, 0)
    for odd in (wild, empty_last):
        sees = np.asarray(reference.cache_mask(slots - len(slots), odd, len(slots), packed)).any(-1)
        expected = reference.attention(queries, cache, odd, None, packed) * sees[..., None, None]
        np.testing.assert_allclose(run(queries, cache, odd, None), expected, atol=1e-5)


def check_what_instruction_sets_differ_in(backend):
    check_extreme_bytes(backend)
    check_exact_rounded_matmul(backend, 5, TABLE)
    check_exact_rounded_matmul(backend, 3, INT8, "int16")
    for format in (INT8, TABLE):
        check_rounded_sums_stay_in_range(backend, format)
    check_exact_rounded_matmul(backend, 1, QFormat(bits=3, group_size=32, zero="point"))
    checks.check_matmul(backend, 1, (37, 70), TABLE, jnp.float32, bias=True)


def check_each_kernel(backend):
    checks.check_matmul(backend, 11, (37, 70), INT8, jnp.float32, bias=True, may_round=True)
    checks.check_tiled_matmul(backend, 3, (3, 21, 70), QFormat(bits=4, group_size=64, zero="point"), jnp.float32)
    checks.check_lookup(backend, 5, (37, 70), TABLE, jnp.float32)
    check_float_matmul(backend, 3, (37, 70), jnp.float16, True)
    check_float_matmul(backend, 3, (37, 70), jnp.bfloat16, False)
    check_float_matmul(backend, 9, (37, 150), jnp.bfloat16, True)
    check_append(backend, jnp.float16)
    stack, ids = checks.normal((5, 3, 7), jnp.bfloat16), np.int32([4, 0, 4])
    np.testing.assert_array_equal(jax.jit(backend.take(stack).run)(ids, stack), stack[ids], strict=True)
    check_normalize(backend, 3, centered=True)
    check_split_heads(backend, 20, jnp.float16 if backend.isa.converts_halves else jnp.float32)
    check_fused_matmul(backend, 1)
    check_fused_matmul(backend, 9)
    if isinstance(backend.isa, Amx):
        checks.check_matmul(backend, 49, (37, 550), INT8, jnp.float32, bias=True, may_round=True)
        check_feed_forward(backend, 33, gated=True, biased=True)
        checks.check_attention(
            backend, [40, 300], 299, 6, 2, 22, jnp.float16, jnp.int8, count=33, bias=True, may_round=True
        )
    check_rounded_attention(backend)
    check_packed_attention(backend, [3, 70, 1, 9], causal=False)
    for count, cache_dtype in ((1, jnp.float16), (7, jnp.int8)):
        options = {"count": count, "bias": True, "soft_cap": 5.0}
        checks.check_attention(backend, [9, 300], 299, 6, 2, 22, jnp.float32, cache_dtype, **options)


def check_format(backend, format):
    for rows in (1, 11):
        checks.check_matmul(backend, rows, (37, 200), format, jnp.float32)
        if format.kind in ("int", "table"):
            check_exact_rounded_matmul(backend, rows, format)
            check_exact_rounded_matmul(backend, rows, format, "int16")
    if isinstance(backend.isa, Amx):
        weight, x = random_weight((37, 600), format), checks.normal((45, 600))
        packed = checks.packed(backend, weight)
        actual = backend.matmul(x, packed, np.dtype(np.float32), True)[0].run(x, packed, None, None)
        assert (
            relative_error(actual, jax.jit(reference.matmul)(x, weight, None, None)) < checks.TOLERANCE["bfloat16"] / 2
        )
