"""Runs kernels outside XLA: with an unreadable page after every buffer, or on an emulated Arm processor."""

import ctypes
import functools
import mmap
import shutil
import subprocess
import time
from pathlib import Path

import jax
import numpy as np

from jquant_kernels.cpu.codegen import abi, ffi, flow, jit, pool, targets
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer, stack, static

ARM_ROOT = Path("/usr/aarch64-linux-gnu")
CAN_EMULATE_ARM = all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-ld"))) and ARM_ROOT.exists()
_IMAGE_BYTES = 32 << 20
_EMULATED_ADDRESS = 1 << 33


class Image:
    """A call frame and all that it points at, in `memory`, which the kernel sees at `address`."""

    def __init__(self, memory, address, operands, results, aliases, attributes):
        self.memory, self.address, self.gaps = memory, address, []
        self.used = abi.CALL_FRAME.itemsize
        frame = memory[: self.used].view(abi.CALL_FRAME)
        arguments = [self._put(operand) for operand in operands]
        outputs = [self._put(np.ones(result.shape, result.dtype)) for result in results]
        for operand, result in (aliases or {}).items():
            outputs[result] = arguments[operand]
        self.results = outputs
        scalars = [
            self._struct(abi.SCALAR, dtype=abi.DTYPE_CODES[value.dtype], value=self._address(np.array([value])))
            for _, value in sorted(attributes.items())
        ]
        groups = {"args": map(self._buffer, arguments), "rets": map(self._buffer, outputs), "attrs": scalars}
        for name, items in groups.items():
            items = np.array(list(items), np.int64)
            frame[name]["size"], frame[name]["items"] = len(items), self._address(items)
        frame["attrs"]["types"] = self._address(np.full(len(scalars), abi.SCALAR_ATTRIBUTE, np.int32))

    def _put(self, array):
        """Copies `array` to just before a page that is left out."""
        end = self.used + array.nbytes + -(self.used + array.nbytes) % mmap.PAGESIZE
        self.gaps.append(end)
        self.used = end + mmap.PAGESIZE
        copy = self.memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def _seen_at(self, copy):
        return self.address + copy.ctypes.data - self.memory.ctypes.data

    def _address(self, array):
        return self._seen_at(self._put(array))

    def _struct(self, layout, /, **fields):
        struct = np.zeros(1, layout)
        for name, value in fields.items():
            struct[name] = value
        return self._address(struct)

    def _buffer(self, copy):
        dims, dtype = self._address(np.array(copy.shape, np.int64)), abi.DTYPE_CODES[copy.dtype]
        return self._struct(abi.BUFFER, dtype=dtype, data=self._seen_at(copy), rank=copy.ndim, dims=dims)


def reroute(monkeypatch, execute):
    """Makes every kernel call go to `execute(handler, operands, results, aliases, attributes)`."""

    def call(handler, operands, results, aliases=None, **attributes):
        def callback(*arrays):
            return execute(handler, [np.asarray(array) for array in arrays], results, aliases, attributes)

        return jax.pure_callback(callback, list(results), *(each for each in operands if each is not None))

    monkeypatch.setattr(ffi.Handler, "call_all", call)
    jax.clear_caches()


def run_fenced(handler, *call):
    memory = np.frombuffer(mmap.mmap(-1, _IMAGE_BYTES), np.uint8)
    image = Image(memory, memory.ctypes.data, *call)
    for gap in image.gaps:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(image.address + gap), mmap.PAGESIZE, 0) == 0
    kernel = jit.link(jit.cached_object(handler.source(), handler.isa), [targets.ENTRY], pool.symbols())
    start = jit.link(jit.cached_object(_host_source(), handler.isa), ["host"], kernel)["host"]
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(start)(image.address) == 0
    return [result.copy() for result in image.results]


def run_emulated(folder, processor, handler, *call):
    for name, code in (*_runtime(handler.isa).items(), ("kernel.o", jit.compile_object(handler.source(), handler.isa))):
        (folder / name).write_bytes(code)
    objects = [*_runtime(handler.isa), "kernel.o", ARM_ROOT / "lib/libc.so.6"]
    linker = ["aarch64-linux-gnu-ld", "-e", "start", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "-o", "program"]
    subprocess.run([*linker, *objects], cwd=folder, check=True)
    memory = np.memmap(folder / "image", np.uint8, "w+", shape=_IMAGE_BYTES)
    image = Image(memory, _EMULATED_ADDRESS, *call)
    with (folder / "image").open("r+b") as file:
        subprocess.run(["qemu-aarch64", "-cpu", processor, "-L", ARM_ROOT, folder / "program"], stdin=file, check=True)
    return [np.array(result) for result in image.results]


@functools.cache
def _runtime(isa):
    """A program that maps its standard input and calls the kernel on it, with three threads."""
    module, map_fixed = Module(), 0x10
    with flow.function(module, "start", 0):
        flags = mmap.MAP_SHARED | map_fixed
        flow.call("mmap", _EMULATED_ADDRESS, _IMAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, flags, 0, 0)
        flow.call(pool.CONFIGURE, 3, time.CLOCK_MONOTONIC)
        flow.call("_exit", flow.call("host", _EMULATED_ADDRESS))
    sources = {"main.o": str(module), "host.o": _host_source(), "pool.o": pool.source(isa)}
    return {name: jit.compile_object(source, isa) for name, source in sources.items()}


def _host_source():
    """Stands in for XLA: `host(frame)` calls the kernel, and what that schedules gets a thread of its own."""
    module = Module()
    with flow.function(module, "schedule", 1) as (address,):
        arguments, thread = Pointer.at(address, abi.ARGUMENTS["schedule"]), stack(np.int64)
        flow.call("pthread_create", thread, 0, arguments["task"].load(), arguments["data"].load())
        flow.call("pthread_detach", thread.load())
    with flow.function(module, "host", 1) as (frame,):
        api = static("api", abi.API)
        api["schedule"].store(Pointer("@schedule", np.uint8).address)
        Pointer.at(frame, abi.CALL_FRAME)["api"].store(api.address)
        flow.finish(flow.call(targets.ENTRY, frame))
    return str(module)
