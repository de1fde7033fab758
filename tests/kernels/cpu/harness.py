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

from jquant_kernels.cpu.codegen import ffi, flow, jit, pool
from jquant_kernels.cpu.codegen.module import Module

ARM_ROOT = Path("/usr/aarch64-linux-gnu")
CAN_EMULATE_ARM = all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-ld"))) and ARM_ROOT.exists()
_IMAGE_BYTES = 32 << 20
_EMULATED_ADDRESS = 1 << 33


class Image:
    """A call frame and all that it points at, in `memory`, which the kernel sees at `address`."""

    def __init__(self, memory, address, operands, results, aliases, attributes):
        self.memory, self.address, self.gaps = memory, address, []
        self.used = ffi.CALL_FRAME.itemsize
        frame = memory[: self.used].view(ffi.CALL_FRAME)
        arguments = [self._put(operand) for operand in operands]
        outputs = [self._put(np.ones(result.shape, result.dtype)) for result in results]
        for operand, result in (aliases or {}).items():
            outputs[result] = arguments[operand]
        self.result = outputs[0]
        scalars = [
            self._struct(ffi.SCALAR, dtype=ffi.DTYPE_CODES[value.dtype], value=self._address(np.array([value])))
            for _, value in sorted(attributes.items())
        ]
        groups = {"args": map(self._buffer, arguments), "rets": map(self._buffer, outputs), "attrs": scalars}
        for name, items in groups.items():
            items = np.array(list(items), np.int64)
            frame[name]["size"], frame[name]["items"] = len(items), self._address(items)
        frame["attrs"]["types"] = self._address(np.full(len(scalars), ffi.SCALAR_ATTRIBUTE, np.int32))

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
        dims, dtype = self._address(np.array(copy.shape, np.int64)), ffi.DTYPE_CODES[copy.dtype]
        return self._struct(ffi.BUFFER, dtype=dtype, data=self._seen_at(copy), rank=copy.ndim, dims=dims)


def reroute(monkeypatch, execute):
    """Makes every kernel call go to `execute(handler, operands, results, aliases, attributes)`."""

    def call(handler, operands, results, aliases=None, **attributes):
        def callback(*arrays):
            return execute(handler, [np.asarray(array) for array in arrays], results, aliases, attributes)

        return jax.pure_callback(callback, results[0], *(each for each in operands if each is not None))

    monkeypatch.setattr(ffi.Handler, "call", call)
    jax.clear_caches()


def run_fenced(handler, *call):
    memory = np.frombuffer(mmap.mmap(-1, _IMAGE_BYTES), np.uint8)
    image = Image(memory, memory.ctypes.data, *call)
    for gap in image.gaps:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(image.address + gap), mmap.PAGESIZE, 0) == 0
    code = jit.cached_object(handler.source(), handler.isa)
    entry = jit.link(code, [ffi.ENTRY], pool.symbols())[ffi.ENTRY]
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(entry)(image.address) == 0
    return image.result.copy()


def run_emulated(folder, processor, handler, *call):
    for name, code in (*_runtime(handler.isa).items(), ("kernel.o", jit.compile_object(handler.source(), handler.isa))):
        (folder / name).write_bytes(code)
    objects = ["main.o", "pool.o", "kernel.o", ARM_ROOT / "lib/libc.so.6"]
    linker = ["aarch64-linux-gnu-ld", "-e", "start", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1", "-o", "program"]
    subprocess.run([*linker, *objects], cwd=folder, check=True)
    memory = np.memmap(folder / "image", np.uint8, "w+", shape=_IMAGE_BYTES)
    image = Image(memory, _EMULATED_ADDRESS, *call)
    with (folder / "image").open("r+b") as file:
        subprocess.run(["qemu-aarch64", "-cpu", processor, "-L", ARM_ROOT, folder / "program"], stdin=file, check=True)
    return np.array(image.result)


@functools.cache
def _runtime(isa):
    """A program that maps its standard input and calls the kernel on it, with three threads."""
    module, map_fixed = Module(), 0x10
    with flow.function(module, "start", 0):
        flags = mmap.MAP_SHARED | map_fixed
        flow.call("mmap", _EMULATED_ADDRESS, _IMAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, flags, 0, 0)
        flow.call(pool.RESET, 3, time.CLOCK_MONOTONIC)
        flow.call("_exit", flow.call(ffi.ENTRY, _EMULATED_ADDRESS))
    return {"main.o": jit.compile_object(str(module), isa), "pool.o": jit.compile_object(pool.source(isa), isa)}
