import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import QFormat
from jquant_kernels.backend import Declined
from jquant_kernels.samples import random_weight
from jquant_kernels.tpu import TpuBackend
from jquant_kernels.tpu.unpacking import widen
from tests.kernels import checks
from tests.kernels.tpu.lowering import CHIPS, on_chip

BACKEND = TpuBackend()


@pytest.mark.parametrize("format", [*checks.FORMATS, QFormat(bits=4, group_size=256, zero="shift")], ids=str)
@pytest.mark.parametrize("scale_dtype", [np.float16, jnp.bfloat16, np.float32])
def test_unpacking_on_the_host_is_exact(format, scale_dtype):
    for shape in [(1, 1), (130, 600), (2, 128, 256)]:
        weight = random_weight(shape, format, scale_dtype=scale_dtype)
        packed = BACKEND.pack(weight)
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(packed))
        checks.assert_same_weight(BACKEND.unpack(packed), weight)


@pytest.mark.parametrize(
    ("shape", "format"),
    [
        ((130, 200), QFormat(bits=4, group_size=96, zero="shift")),
        ((2, 130, 200), QFormat(bits=6, group_size=32, zero="point")),
        *(pytest.param((130, 200), format, marks=pytest.mark.slow) for format in checks.FORMATS[::3]),
    ],
    ids=str,
)
def test_traced_packing_matches_the_host(shape, format):
    checks.check_packing(BACKEND, shape, format)


def test_the_layout_is_the_same_on_every_chip():
    weight = random_weight((130, 200), QFormat(bits=4, group_size=32))
    expected = BACKEND.pack(weight)
    for chip in CHIPS:
        with on_chip(chip):
            checks.assert_same_weight(BACKEND.pack(weight), expected)


@pytest.mark.parametrize(("shape", "growth"), [((256, 4096), 1), ((4544, 4544), 1.03), ((1536, 576), 1.14)])
def test_padding_is_small(shape, growth):
    weight = random_weight(shape, QFormat(bits=4, group_size=32))
    assert jax.eval_shape(BACKEND.pack, weight).nbytes <= growth * weight.nbytes


@pytest.mark.parametrize(
    ("format", "reason"),
    [
        (QFormat(bits=16), "int16"),
        (QFormat(bits=8, kind="float8_e4m3fnuz"), "fnuz"),
        (QFormat(bits=4, group_size=32, group_axis="output"), "input axis"),
        (QFormat(bits=4, group_size=24), "multiple of 16"),
    ],
    ids=str,
)
def test_formats_without_a_kernel_are_declined(format, reason):
    with pytest.raises(Declined, match=reason):
        BACKEND.pack(random_weight((64, 96), format))


def test_the_input_order_is_carried_along():
    order = np.arange(64, dtype=np.int32)[::-1]
    weight = dataclasses.replace(random_weight((8, 64), QFormat(bits=4)), order=order)
    np.testing.assert_array_equal(BACKEND.pack(weight).order, order)


def test_every_float16_is_widened_exactly():
    bits = np.arange(-(2**15), 2**15).astype(np.int16)
    np.testing.assert_array_equal(jax.jit(widen)(bits), bits.view(np.float16).astype(np.float32))
