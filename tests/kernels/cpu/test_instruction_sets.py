import dataclasses
import functools
import struct

import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels import JQuantError
from jquant_kernels.cpu import CpuBackend
from jquant_kernels.cpu.attention.spans import SpanAttention
from jquant_kernels.cpu.codegen import isa, jit, pool
from jquant_kernels.cpu.matmul import Matmul
from jquant_kernels.cpu.weights import Encoding
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.cpu import harness, suite

ARM_LINUX = "aarch64-unknown-linux-gnu"
ON_THIS_PROCESSOR = isa.host_instruction_sets()


@pytest.mark.parametrize("instruction_set", ON_THIS_PROCESSOR, ids=str)
def test_products(instruction_set):
    suite.check_what_instruction_sets_differ_in(CpuBackend(isa=instruction_set))


@pytest.mark.slow
@pytest.mark.parametrize("instruction_set", ON_THIS_PROCESSOR[1:], ids=str)
def test_narrower_sets(instruction_set):
    backend = CpuBackend(isa=instruction_set)
    suite.check_each_kernel(backend)
    for format in checks.FORMATS[2::3]:
        suite.check_format(backend, format)


def test_a_variable_picks_the_set(monkeypatch):
    monkeypatch.setenv("JQUANT_ISA", "portable")
    assert isa.host_instruction_sets.__wrapped__() == (isa.Portable(),)
    monkeypatch.setenv("JQUANT_ISA", "sse9")
    with pytest.raises(JQuantError, match=r"'sse9'.* only .*portable"):
        isa.host_instruction_sets.__wrapped__()


def test_every_half_has_its_value_without_a_conversion_instruction():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    x = np.ones((1, 1), np.float32)
    actual = CpuBackend(isa=isa.Portable()).float_matmul(x, halves, False)[0].run(x, halves)
    np.testing.assert_array_equal(actual, halves.astype(np.float32))


@pytest.mark.slow
@pytest.mark.skipif(not harness.CAN_EMULATE_ARM, reason="needs qemu-user and Debian's arm64 cross binutils and libc")
@pytest.mark.parametrize(("kind", "processor"), [(isa.NeonDot, "neoverse-n1"), (isa.Neon, "cortex-a53")])
def test_emulated_arm(monkeypatch, tmp_path, kind, processor):
    harness.reroute(monkeypatch, functools.partial(harness.run_emulated, tmp_path, processor))
    backend = CpuBackend(isa=kind(ARM_LINUX))
    suite.check_what_instruction_sets_differ_in(backend)
    suite.check_each_kernel(backend)
    checks.check_matmul(backend, 1, (2000, 200), checks.FORMATS[2], jnp.float32, may_round=True)
    checks.check_matmul(backend, 1, (37, 200), checks.FORMATS[-2], jnp.float32)


def sample_kernels(instruction_set):
    encoding = Encoding.of(random_weight((16, 32), suite.TABLE))
    matmul = Matmul(isa=instruction_set, encoding=encoding, inputs="rounded", height=1, width=1, has_bias=True)
    options = {"head_dim": 16, "cache_dtype": np.dtype(np.float16), "has_bias": False, "has_soft_cap": True}
    return [matmul, SpanAttention(isa=instruction_set, queries=1, **options)]


def undefined_symbols(elf):
    (table,), (count,) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<H", elf, 60)
    sections = [struct.unpack_from("<IIQQQQI", elf, table + 64 * index) for index in range(count)]
    ((*_, start, size, names),) = (section for section in sections if section[1] == 2)
    symbols = struct.iter_unpack("<IHHQQ", elf[start : start + size])
    return {elf[sections[names][4] + at :].split(b"\0")[0].decode() for at, _, section, *_ in symbols if not section}


@pytest.mark.parametrize("instruction_set", [isa.Portable("x86_64-unknown-linux-gnu"), isa.NeonDot(ARM_LINUX)], ids=str)
def test_kernels_need_no_compiler_runtime(instruction_set):
    for kernel in sample_kernels(instruction_set):
        needed = undefined_symbols(jit.compile_object(kernel.source(), instruction_set))
        assert needed - {"", "memcpy", "memset"} == {pool.RUN}


@pytest.mark.parametrize(
    "instruction_set", [isa.NeonDot("arm64-apple-darwin23.0.0"), isa.Avx2("x86_64-apple-darwin23.0.0")], ids=str
)
def test_compiles_for_macos(instruction_set):
    for source in (sample_kernels(instruction_set)[0].source(), pool.source(instruction_set)):
        assert jit.compile_object(source, instruction_set).startswith(b"\xcf\xfa\xed\xfe")


def test_names_tell_variants_apart():
    matmul = sample_kernels(isa.Portable())[0]
    encoding = dataclasses.replace(matmul.encoding, scale_dtype=np.dtype(jnp.bfloat16))
    changes = [{}, {"isa": isa.Avx2()}, {"encoding": encoding}, {"has_bias": False}, {"inputs": "float"}]
    assert len({dataclasses.replace(matmul, **change).name for change in changes}) == len(changes)
