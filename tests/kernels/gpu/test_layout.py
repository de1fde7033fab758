import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import QFormat
from jquant_kernels.backend import Declined
from jquant_kernels.gpu import GpuBackend, tables
from jquant_kernels.samples import abstract_weight, random_weight
from tests.kernels import checks
from tests.kernels.gpu.operations import INT4, INT8, TABLE, WHOLE_TABLE

BACKEND = GpuBackend()


@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
def test_unpack_undoes_pack(format):
    checks.check_packing(BACKEND, (70, 200), format)


@pytest.mark.parametrize(("format", "scale_dtype"), [(TABLE, jnp.bfloat16), (checks.FORMATS[9], np.float32)], ids=str)
def test_unpack_undoes_pack_for_experts(format, scale_dtype):
    checks.check_packing(BACKEND, (3, 70, 200), format, scale_dtype)


@pytest.mark.parametrize("format", [INT4, TABLE, INT8], ids=str)
@pytest.mark.parametrize("shape", [(4096, 4096), (4544, 4544), (50257, 768)], ids=str)
def test_padding_is_small(shape, format):
    portable = shape[0] * shape[1] * (format.bits / 8 + 2 / format.group_size)
    assert portable <= abstract_weight(shape, format, BACKEND.pack).nbytes < 1.025 * portable


def test_only_tables_of_whole_bytes_are_marked_whole():
    assert tables.pack(WHOLE_TABLE)[tables.IS_WHOLE] == 1
    for other in (WHOLE_TABLE + 1, WHOLE_TABLE - 2, WHOLE_TABLE / 2):
        assert tables.pack(other)[tables.IS_WHOLE] == 0


@pytest.mark.parametrize(
    ("format", "scale_dtype", "reason"),
    [
        (QFormat(bits=16), np.float16, "up to 8 bits"),
        (QFormat(bits=8, group_axis="output"), np.float16, "along the input"),
        (QFormat(bits=4, group_size=20), np.float16, "groups of 20"),
        (QFormat(bits=4, group_size=112), np.float16, "groups of 112"),
        (INT4, jnp.float8_e5m2, "no float8_e5m2 scales"),
    ],
)
def test_pack_declines_what_no_kernel_reads(format, scale_dtype, reason):
    with pytest.raises(Declined, match=reason):
        BACKEND.pack(random_weight((8, 256), format, scale_dtype=scale_dtype))
