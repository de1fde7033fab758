"""Every variant against the reference, in Pallas' GPU interpreter with race detection."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import QFormat, reference
from jquant_kernels.gpu import CHIPS, GpuBackend, attention, tiles
from jquant_kernels.gpu.target import plgpu
from jquant_kernels.gpu.tiles import Tiles
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.gpu.operations import FP8_ROWS, INT4, INT8, INT8_ROWS, TABLE, WHOLE_TABLE

pytestmark = pytest.mark.gpu_interpreter

# Each device adds a thread to XLA's pool, and the largest cluster needs nine. The fixture below reports a failure.
THREADS = 10

HOPPER, AMPERE, ADA, BLACKWELL = (
    GpuBackend(interpret=True, chip=CHIPS[name]) for name in ("sm_90", "sm_80", "sm_89", "sm_100")
)
BF16, F16 = jnp.bfloat16, jnp.float16
MORE_FORMATS = [
    QFormat(bits=6, group_size=16),
    QFormat(bits=4, group_size=256),
    QFormat(bits=4, zero="point"),
    QFormat(bits=4, kind="table"),
    QFormat(bits=8, kind="float8_e4m3fnuz", group_size=64),
]


def name(value):
    if isinstance(value, GpuBackend):
        return "sm_{}{}".format(*value.chip.capability)
    return getattr(value, "__name__", str(value))


def internals():
    return importlib.import_module("jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks")


@pytest.fixture(autouse=True)
def _interpreter(request, monkeypatch):
    assert jax.__version_info__ >= (0, 12), "Older interpreters neither run wgmma from registers nor raise on a race."
    assert len(jax.devices()) >= THREADS, f"Select only -m gpu_interpreter, or set JAX_NUM_CPU_DEVICES={THREADS}."
    backend = getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend")
    if backend in (AMPERE, ADA):
        # The bulk copies that stand in for `cp.async` must not forgive a window that overhangs its array.
        monkeypatch.setattr(internals().AsyncCopyGmemToSmemTask, "out_of_bounds_source_fill", None)
    yield
    internals().reset_gpu_interpret_mode_state()


@pytest.fixture
def force(monkeypatch):
    """Makes the given tiles the only candidate, since small shapes would never fill the pipeline of the real ones."""
    return lambda only, module=tiles: monkeypatch.setattr(module, "candidates", lambda *_: [only])


@pytest.fixture
def change_weights(monkeypatch):
    def change(**leaves):
        def changed(*arguments, **keywords):
            weight = random_weight(*arguments, **keywords)
            return dataclasses.replace(weight, **{key: new(getattr(weight, key)) for key, new in leaves.items()})

        monkeypatch.setattr(checks, "random_weight", changed)

    return change


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
@pytest.mark.parametrize("format", checks.FORMATS + MORE_FORMATS, ids=str)
def test_formats(format, dtype, force):
    force(Tiles(tokens=8, slabs=1, step=192 if format.group_size == 96 else 128))
    checks.check_matmul(HOPPER, 3, (70, 600), format, dtype, bias=True)


@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
@pytest.mark.parametrize("backend", [AMPERE], ids=name)
def test_formats_with_mma(backend, format):
    checks.check_matmul(backend, 3, (70, 600), format, BF16, bias=True)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
@pytest.mark.parametrize("scale_dtype", [BF16, np.float32], ids=name)
@pytest.mark.parametrize("format", [INT8_ROWS, TABLE, QFormat(bits=4, group_size=64, zero="shift")], ids=str)
def test_scale_dtypes(format, scale_dtype, dtype):
    checks.check_matmul(HOPPER, 3, (70, 200), format, dtype, scale_dtype=scale_dtype)


@pytest.mark.parametrize(("dtype", "factor"), [(F16, 2**-7), (BF16, 2**-50), (BF16, 2**40)], ids=name)
@pytest.mark.parametrize("format", [INT8, checks.FORMATS[2], checks.FORMATS[16]], ids=str)
def test_scales_beyond_float16(format, dtype, factor, change_weights):
    change_weights(scale=lambda scale: scale * np.float32(factor))
    checks.check_matmul(HOPPER, 3, (70, 200), format, dtype, scale_dtype=np.float32)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
@pytest.mark.parametrize("format", [*checks.FORMATS[:3], INT4, checks.FORMATS[11], TABLE, FP8_ROWS], ids=str)
def test_every_code_is_unpacked_exactly(format, dtype):
    """With scales that are powers of two, multiplying by the identity must give the weights bit for bit."""
    weight = random_weight((64, 64), format)
    table = None if weight.table is None else WHOLE_TABLE
    weight = dataclasses.replace(weight, scale=np.ldexp(np.sign(weight.scale), -3), table=table)
    x, packed = jnp.eye(64, dtype=dtype), checks.packed(HOPPER, weight)
    actual = jax.jit(HOPPER.matmul(x, packed, x.dtype, False)[0].run)(x, packed, None, None)
    np.testing.assert_array_equal(actual.astype(jnp.float32).T, reference.dequantize(weight))


@pytest.mark.parametrize(
    ("backend", "rows", "only"),
    [
        (HOPPER, 1, Tiles(tokens=8, slabs=1, step=256, overlapped=True)),
        (HOPPER, 5, Tiles(tokens=8, slabs=1, step=64, stages=3, splits=2, clustered=True)),
        (HOPPER, 13, Tiles(tokens=16, slabs=2, step=64, splits=4, clustered=True)),
        (HOPPER, 13, Tiles(tokens=16, slabs=2, step=64, splits=5)),
        (HOPPER, 70, Tiles(tokens=64, slabs=2, step=128, splits=2, clustered=True)),
        (HOPPER, 130, Tiles(tokens=128, slabs=2, step=128)),
        (HOPPER, 130, Tiles(tokens=128, slabs=2, step=128, workers=2, stages=3)),
        (HOPPER, 260, Tiles(tokens=256, slabs=1, step=128, workers=2)),
        (AMPERE, 5, Tiles(tokens=8, slabs=1, step=256)),
        (AMPERE, 13, Tiles(tokens=16, slabs=2, step=128, splits=2)),
        (AMPERE, 70, Tiles(tokens=64, slabs=2, step=64, stages=3)),
        (BLACKWELL, 13, Tiles(tokens=16, slabs=2, step=128, splits=2, clustered=True)),
    ],
    ids=name,
)
@pytest.mark.parametrize("format", [checks.FORMATS[8], TABLE], ids=str)
def test_variants(backend, rows, only, format, force, change_weights):
    force(only)
    change_weights(table=lambda table: table if table is None else WHOLE_TABLE)
    checks.check_matmul(backend, rows, (130, 750), format, BF16, bias=True)


@pytest.mark.parametrize(("backend", "rows"), [(HOPPER, 2), (HOPPER, 140), (ADA, 20)], ids=name)
def test_every_candidate(backend, rows):
    checks.check_matmul(backend, rows, (70, 1000), INT4, BF16, every=True)


@pytest.mark.parametrize("shape", [(1, 1), (576, 576), (65, 4544)], ids=str)
@pytest.mark.parametrize("backend", [HOPPER, AMPERE], ids=name)
def test_odd_shapes(backend, shape):
    checks.check_matmul(backend, 9, shape, TABLE, BF16)


@pytest.mark.parametrize(
    ("backend", "rows", "only"),
    [
        (HOPPER, 3, Tiles(tokens=8, slabs=1, step=64, splits=2, clustered=True)),
        (HOPPER, 130, Tiles(tokens=128, slabs=1, step=128, workers=2)),
        (ADA, 20, Tiles(tokens=32, slabs=2, step=64, splits=2)),
    ],
    ids=name,
)
@pytest.mark.parametrize(
    ("format", "rounded"),
    [(INT8_ROWS, jnp.int8), (FP8_ROWS, jnp.float8_e4m3fn), (INT8, jnp.int8), (checks.FORMATS[16], jnp.float8_e4m3fn)],
    ids=name,
)
def test_8_bit_activations(backend, rows, only, format, rounded, force):
    force(only)
    checks.check_matmul(backend, rows, (70, 370), format, BF16, bias=True, rounded=rounded)


@pytest.mark.parametrize(
    ("backend", "rows", "only"),
    [
        (HOPPER, 1, Tiles(tokens=8, slabs=1, step=64, splits=2, clustered=True)),
        (HOPPER, 128, Tiles(tokens=128, slabs=1, step=128, workers=2)),
        (AMPERE, 4, Tiles(tokens=32, slabs=2, step=64, splits=2)),
    ],
    ids=name,
)
@pytest.mark.parametrize("format", [INT8_ROWS, TABLE], ids=str)
def test_experts(backend, rows, only, format, force):
    force(only)
    checks.check_tiled_matmul(backend, rows, (3, 130, 370), format, BF16)


@pytest.mark.parametrize("format", checks.FORMATS, ids=str)
def test_lookup(format):
    checks.check_lookup(HOPPER, 4, (130, 300), format, jnp.float32)


def test_lookup_in_every_width():
    checks.check_lookup(HOPPER, 3, (70, 1024), TABLE, BF16, every=True)


@pytest.mark.parametrize("backend", [HOPPER, AMPERE], ids=name)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "cache_dtype", "options"),
    [
        (4, 2, 64, BF16, BF16, {}),
        (7, 1, 128, F16, F16, {"window": 150}),
        (2, 1, 256, BF16, jnp.int8, {"soft_cap": 5.0}),
        (2, 2, 96, F16, jnp.int8, {"window": 1}),
        (3, 1, 80, BF16, F16, {"count": 3, "window": 200}),
        (2, 1, 128, BF16, jnp.int8, {"count": 2, "causal": False}),
    ],
    ids=name,
)
def test_attention(backend, heads, kv_heads, head_dim, dtype, cache_dtype, options, force):
    force(attention.Tiles(splits=2, stages=2), attention)
    checks.check_attention(backend, [3, 129, 392], 392, heads, kv_heads, head_dim, dtype, cache_dtype, **options)


def test_attention_in_every_candidate_and_past_the_capacity():
    checks.check_attention(HOPPER, [1, 270], 264, 2, 1, 64, BF16, BF16, every=True)


def test_attention_reads_only_what_it_can_see():
    cache = jax.tree.map(jnp.ones_like, attention.KeyValues.zeros(2, 1, 512, 64, BF16))
    cache = jax.tree.map(
        lambda leaf: leaf.at[0].set(jnp.nan).at[1, :, :128].set(jnp.nan).at[1, :, 256:].set(jnp.nan), cache
    )
    queries, options = jnp.ones((2, 1, 2, 64), BF16), attention.AttentionOptions(scale=0.1, window=100)
    actual = jax.jit(HOPPER.attention(queries, cache, options, None)[0].run)(queries, cache, jnp.array([0, 250]), None)
    np.testing.assert_array_equal(actual[:, 0, :, 0].astype(jnp.float32), [[0, 0], [1, 1]])


def test_a_race_fails_the_check(force, monkeypatch):
    force(Tiles(tokens=8, slabs=1, step=64))
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    with pytest.raises(Exception, match=r"(?i)race"):
        checks.check_matmul(HOPPER, 3, (64, 256), INT4, BF16)
