"""The kernels that XLA can call in this process, by the names that programs know them by."""

import ctypes

import jax

from jquant_kernels.cpu.codegen import jit, pool
from jquant_kernels.cpu.codegen.isa import host_instruction_sets

ENTRY = "jquant_handler"

_OBJECTS: dict[str, bytes] = {}


def register(name: str, code: bytes) -> None:
    """Links a handler's object code, unless one of that name is there already."""
    # Finding the sets is also what gets this process leave to use the matrix unit.
    host_instruction_sets()
    with jit.LOCK:
        if name not in _OBJECTS:
            address = jit.link(code, (ENTRY,), pool.symbols())[ENTRY]
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
            _OBJECTS[name] = code


def named_in(program: bytes) -> dict[str, bytes]:
    """What another process must register before it can load a serialized program."""
    with jit.LOCK:
        return {name: code for name, code in _OBJECTS.items() if name.encode() in program}
