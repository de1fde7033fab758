import gc
import tracemalloc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import QFormat
from jquant_kernels.backend import Declined
from jquant_kernels.cpu.memory import Allocator
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.cpu.suite import INT8, TABLE


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_packing_is_exact(backend, bits):
    checks.check_packing(backend, (37, 70), QFormat(bits=bits, group_size=32, zero="point"))


@pytest.mark.slow
@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
def test_packing_a_stack_is_exact(backend, format):
    checks.check_packing(backend, (3, 21, 200), format, jnp.bfloat16)


@pytest.mark.parametrize("format", [TABLE, QFormat(bits=3, group_size=32)], ids=str)
def test_packing_makes_little_but_its_result(backend, format):
    weight = random_weight((2, 2001, 4544), format)
    tracemalloc.start()
    packed = backend.pack(weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert packed.nbytes < 1.01 * weight.nbytes
    assert peak < packed.nbytes + (3 << 20)
    checks.assert_same_weight(backend.unpack(packed), weight)


@pytest.mark.parametrize(
    "format", [QFormat(bits=16), QFormat(bits=4, group_size=16), QFormat(bits=4, group_axis="output")], ids=str
)
def test_other_formats_are_declined(backend, format):
    with pytest.raises(Declined):
        backend.pack(random_weight((16, 64), format))


def test_one_group_may_have_any_size(backend):
    checks.check_matmul(backend, 1, (16, 70), QFormat(bits=8, group_size=70), jnp.float32)


def test_placed_weights_lie_side_by_side_until_they_are_dropped():
    allocator, source = Allocator(), np.arange(100_000, dtype=np.uint32)
    first, second, third = (allocator.place(source) for _ in range(3))
    assert second.unsafe_buffer_pointer() - first.unsafe_buffer_pointer() == source.nbytes
    slab = weakref.ref(allocator._open_slab())
    del second
    gc.collect()
    np.testing.assert_array_equal(first, source)
    np.testing.assert_array_equal(third, source)
    del first, third
    gc.collect()
    assert slab() is None


@pytest.mark.parametrize("size", [16, 100_000])
def test_a_placed_weight_does_not_follow_its_source(backend, size):
    source = np.ones(size, np.float32)
    placed = backend.place(source)
    source[:] = 0
    assert np.asarray(placed).all()


def test_packed_bytes_are_the_portable_ones(backend):
    weight = random_weight((960, 576), INT8)
    assert backend.pack(weight).nbytes == weight.nbytes
