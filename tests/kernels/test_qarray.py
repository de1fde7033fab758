"""The portable layout and the reference, against a decoder that shares no code with them."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jquant_kernels as kernels
from jquant_kernels import OperandError, QArray, QFormat, reference
from jquant_kernels.bits import pack_bits, unpack_bits
from jquant_kernels.samples import random_weight
from tests.kernels.checks import FORMATS

PORTABLE_ONLY = [
    QFormat(bits=16, group_size=7, zero="point"),
    QFormat(bits=3, group_size=5, group_axis="output", zero="shift"),
    QFormat(bits=8, group_axis="output"),
    QFormat(bits=8, kind="float8_e4m3fnuz", group_size=1),
]
WIDTHS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 16])


def decoded(weight):
    """A matrix in float64, one weight at a time."""
    format, matrix = weight.format, np.empty(weight.shape)
    for row, stored in np.ndindex(weight.shape):
        code = int.from_bytes(weight.codes[row].tobytes(), "little") >> stored * format.bits & (1 << format.bits) - 1
        size = format.group_size or max(weight.shape)
        group = (row, stored // size) if format.group_axis == "input" else (row // size, stored)
        scale = float(weight.scale[group])
        if format.kind == "table":
            value = float(weight.table[code]) * scale
        elif format.kind != "int":
            value = float(np.uint8(code).view(getattr(ml_dtypes, format.kind))) * scale
        elif format.zero == "shift":
            value = code * scale - float(weight.zero[group])
        else:
            value = (code - (int(weight.zero[group]) if format.zero else 2 ** (format.bits - 1))) * scale
        matrix[row, stored if weight.order is None else weight.order[stored]] = value
    return matrix


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.data(), WIDTHS)
def test_fields_lie_in_a_little_endian_stream(data, bits):
    fields = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=50))
    packed = pack_bits(np.array([fields], np.uint16), bits)
    stream = sum(field << index * bits for index, field in enumerate(fields))
    assert packed.tobytes() == stream.to_bytes(-(-len(fields) * bits // 8), "little")
    assert unpack_bits(packed, bits, len(fields)).tolist() == [fields]


def test_traced_fields_pack_as_on_the_host():
    fields = {bits: np.random.default_rng(bits).integers(2**bits, size=(2, 37), dtype=np.uint16) for bits in (3, 6, 16)}
    packed = jax.jit(lambda: {bits: pack_bits(jnp.asarray(each), bits) for bits, each in fields.items()})()
    for bits, each in fields.items():
        np.testing.assert_array_equal(packed[bits], pack_bits(each, bits), strict=True)


@pytest.mark.parametrize("format", FORMATS + PORTABLE_ONLY, ids=str)
def test_every_format_means_what_it_says(format):
    rng = np.random.default_rng(0)
    plain = random_weight((11, 137), format)
    codes = unpack_bits(plain.codes, format.bits, 137)
    weight = QArray.from_codes(
        codes, plain.scale, format, zero=plain.zero, table=plain.table, order=rng.permutation(137)
    )
    x, ids, expected = rng.standard_normal((3, 137)), np.array([10, 0, 6], np.int32), decoded(weight)
    matrix, product, rows = jax.jit(lambda w: (kernels.dequantize(w), kernels.matmul(x, w), kernels.lookup(w, ids)))(
        weight
    )
    np.testing.assert_allclose(matrix, expected, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(rows, expected[ids], rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(product, x @ expected.T, atol=1e-5)


def test_concrete_codes_can_be_packed_inside_a_trace():
    codes, order = jax.device_put((np.array([[1, 15]], np.uint8), np.array([1, 0])))
    weight = jax.jit(lambda scale: QArray.from_codes(codes, scale, QFormat(bits=4), order=order))(2.0)
    np.testing.assert_array_equal(decoded(jax.device_get(weight)), [[14, -14]])


def test_a_scalar_is_a_scale_for_the_whole_tensor():
    weight = QArray.from_codes(np.array([[0, 255], [128, 130]], np.uint8), np.float64(0.5), QFormat(bits=8))
    np.testing.assert_array_equal(decoded(weight), [[-64, 63.5], [0, 1]])
    assert weight.nbytes == 4 + 2 * 4


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_rounded_rows_saturate_and_survive_zeros(dtype):
    x = np.array([[0, 0], [1e6, -3]], np.float32)
    codes, scale = jax.jit(reference.round_rows, static_argnums=1)(x, dtype)
    np.testing.assert_allclose((np.asarray(codes, np.float32) * scale)[:, 0], [0, 1e6], rtol=1e-6)
    codes, _ = jax.jit(reference.round_rows, static_argnums=1)(x, dtype, 1.0)
    assert np.asarray(codes, np.float32)[1].tolist() == [127 if dtype == jnp.int8 else 448, -3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 7}, "not 7"),
        ({"bits": 8, "kind": "table"}, "not 8"),
        ({"bits": 4, "kind": "nf4"}, "Unknown kind"),
        ({"bits": 4, "group_size": 0}, "positive"),
        ({"bits": 4, "group_axis": "rows"}, "group_axis"),
        ({"bits": 4, "zero": True}, "zero is"),
        ({"bits": 4, "kind": "table", "zero": "point"}, "no zero"),
    ],
)
def test_bad_formats_are_refused(settings, message):
    with pytest.raises(OperandError, match=message):
        QFormat(**settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": np.zeros((2, 4), np.int8)}, "unsigned"),
        ({"codes": np.full((2, 4), 16, np.uint8)}, "fit in 4 bits"),
        ({"codes": np.zeros((0, 4), np.uint8)}, "non-empty"),
        ({"scale": np.ones((2, 3), np.float32)}, "needs"),
        ({"scale": np.ones((2, 1), np.int32)}, "float"),
        ({"zero": np.zeros((2, 1), np.uint8)}, "takes no"),
        ({"table": np.zeros(16)}, "takes no"),
        ({"order": np.array([0, 1, 1, 3])}, "permutation"),
        ({"order": np.arange(3)}, "shape"),
    ],
)
@pytest.mark.parametrize("move", [np.asarray, jax.device_put], ids=["host", "device"])
def test_bad_leaves_are_refused(change, message, move):
    leaves = {"codes": np.zeros((2, 4), np.uint8), "scale": np.ones((2, 1), np.float32)} | change
    with pytest.raises(OperandError, match=message):
        QArray.from_codes(format=QFormat(bits=4), **jax.tree.map(move, leaves))
