"""Makes generated code an XLA custom call, which checks its operands before it touches them."""

import abc
import ctypes
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jquant_kernels.cpu.codegen import jit, pool
from jquant_kernels.cpu.codegen.flow import call, finish, function, when
from jquant_kernels.cpu.codegen.isa import InstructionSet
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer, stack, string
from jquant_kernels.cpu.codegen.values import Value

ENTRY = "jquant_handler"


def _struct(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


# The leading fields of the structures in XLA's `xla/ffi/api/c_api.h`, which its versions 0.3 to 0.6 share.
_ADDRESS = _SIZE = np.int64
_ENUM = np.int32
_HEADER = {"struct_size": _SIZE, "extension_start": _ADDRESS}
_VERSION = _struct(**_HEADER, major_version=np.int32, minor_version=np.int32)
_METADATA = _struct(struct_size=_SIZE, api_version=_VERSION, traits=np.uint32)
_EXTENSION = _struct(struct_size=_SIZE, type=_ENUM, next=_ADDRESS, metadata=_ADDRESS)
_ERROR_ARGUMENTS = _struct(**_HEADER, message=_ADDRESS, errc=_ENUM)
_API = _struct(**_HEADER, api_version=_VERSION, internal_api=_ADDRESS, create_error=_ADDRESS)
_BUFFERS = _struct(**_HEADER, size=_SIZE, types=_ADDRESS, items=_ADDRESS)
_ATTRIBUTES = _struct(**_HEADER, size=_SIZE, types=_ADDRESS, names=_ADDRESS, items=_ADDRESS)
SCALAR = _struct(dtype=_ENUM, value=_ADDRESS)
BUFFER = _struct(**_HEADER, dtype=_ENUM, data=_ADDRESS, rank=_SIZE, dims=_ADDRESS)
CALL_FRAME = _struct(
    **_HEADER, api=_ADDRESS, ctx=_ADDRESS, stage=_ENUM, args=_BUFFERS, rets=_BUFFERS, attrs=_ATTRIBUTES
)
_API_VERSION = (0, 3)
_METADATA_EXTENSION, _INVALID_ARGUMENT, SCALAR_ATTRIBUTE = 1, 3, 3
DTYPE_CODES = {
    np.dtype(dtype): code
    for dtype, code in [
        (np.int8, 2),
        (np.int32, 4),
        (np.int64, 5),
        (np.uint8, 6),
        (np.uint32, 8),
        (np.float16, 10),
        (np.float32, 11),
        (jnp.bfloat16, 16),
    ]
}

# The size that an axis must have, or None for any size above zero.
Size = Value | int | None


class Frame:
    """Hands out a call's operands, results and attributes, each in order. A mismatch ends the call with an error."""

    def __init__(self, address: Value, kernel: str) -> None:
        self._frame, self._kernel = Pointer.at(address, CALL_FRAME), kernel
        self._taken: dict[str, list[str]] = {"args": [], "rets": [], "attrs": []}

    def operand(self, name: str, dtype: DTypeLike, *shape: Size) -> tuple[Pointer, list[Value]]:
        return self._buffer("args", name, np.dtype(dtype), shape)

    def result(self, name: str, dtype: DTypeLike, *shape: Size) -> tuple[Pointer, list[Value]]:
        return self._buffer("rets", name, np.dtype(dtype), shape)

    def attribute(self, name: str, dtype: DTypeLike) -> Value:
        taken, problem = self._taken["attrs"], f"`{name}` must be one {np.dtype(dtype)}"
        assert all(earlier < name for earlier in taken), "XLA sorts attributes by name"
        scalar = self._next("attrs", name, SCALAR)
        kind = (self._frame["attrs"]["types"].follow(_ENUM) + (len(taken) - 1)).load()
        self.require(
            kind.equals(SCALAR_ATTRIBUTE) & scalar["dtype"].load().equals(DTYPE_CODES[np.dtype(dtype)]), problem
        )
        return scalar["value"].follow(dtype).load()

    def require(self, condition: Value, problem: str) -> None:
        with when(~condition):
            arguments = stack(_ERROR_ARGUMENTS)
            arguments["struct_size"].store(_ERROR_ARGUMENTS.itemsize)
            arguments["extension_start"].store(0)
            arguments["message"].store(string(f"jquant's {self._kernel} kernel: {problem}.").address)
            arguments["errc"].store(_INVALID_ARGUMENT)
            finish(call(self._frame["api"].follow(_API)["create_error"].follow(np.uint8), arguments))

    def answer_metadata_query(self) -> None:
        """XLA calls a handler once without operands, to ask which version it was written for."""
        extension = self._frame["extension_start"].follow(_EXTENSION)
        with when(~extension.address.equals(0)), when(extension["type"].load().equals(_METADATA_EXTENSION)):
            metadata = extension["metadata"].follow(_METADATA)
            metadata["api_version"]["major_version"].store(_API_VERSION[0])
            metadata["api_version"]["minor_version"].store(_API_VERSION[1])
            metadata["traits"].store(0)
            finish()

    def _next(self, group: str, name: str, dtype: np.dtype) -> Pointer:
        index = len(self._taken[group])
        self._taken[group].append(name)
        self.require(self._frame[group]["size"].load() > index, f"`{name}` is missing")
        return (self._frame[group]["items"].follow(_ADDRESS) + index).follow(dtype)

    def _buffer(self, group: str, name: str, dtype: np.dtype, shape: Sequence[Size]) -> tuple[Pointer, list[Value]]:
        buffer = self._next(group, name, BUFFER)
        is_right_kind = buffer["dtype"].load().equals(DTYPE_CODES[dtype]) & buffer["rank"].load().equals(len(shape))
        self.require(is_right_kind, f"`{name}` must be {dtype} with {len(shape)} axes")
        sizes = [(buffer["dims"].follow(_SIZE) + axis).load() for axis in range(len(shape))]
        fits = [size > 0 if wanted is None else size.equals(wanted) for size, wanted in zip(sizes, shape, strict=True)]
        self.require(functools.reduce(Value.__and__, fits), f"the shape of `{name}` does not fit the other operands")
        return buffer["data"].follow(dtype), sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Handler(abc.ABC):
    """One variant of a kernel. Its fields are all that the machine code depends on; sizes are read at run time."""

    isa: InstructionSet

    @abc.abstractmethod
    def emit(self, frame: Frame) -> None: ...

    @property
    def name(self) -> str:
        fields = (f"{field.name}={getattr(self, field.name)}" for field in dataclasses.fields(self))
        return f"jquant.{type(self).__name__}({','.join(fields)})"

    def source(self) -> str:
        module = Module()
        with function(module, ENTRY, 1) as (address,):
            frame = Frame(address, type(self).__name__)
            frame.answer_metadata_query()
            self.emit(frame)
        return str(module)

    def call(
        self,
        operands: Sequence[jax.Array | None],
        results: Sequence[jax.ShapeDtypeStruct],
        aliases: Mapping[int, int] | None = None,
        **attributes: np.generic,
    ) -> jax.Array:
        """Gives the first result; any others are scratch space. Operands that are None are left out."""
        with jit.LOCK:
            _register(self)
        target = jax.ffi.ffi_call(self.name, results, input_output_aliases=dict(aliases or {}))
        return target(*(operand for operand in operands if operand is not None), **attributes)[0]


@functools.cache
def _register(handler: Handler) -> None:
    address = jit.link(jit.cached_object(handler.source(), handler.isa), (ENTRY,), pool.symbols())[ENTRY]
    jax.ffi.register_ffi_target(handler.name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
