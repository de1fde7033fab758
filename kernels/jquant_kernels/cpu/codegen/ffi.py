"""Makes generated code an XLA custom call, which checks its operands before it touches them."""

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from numpy.typing import DTypeLike

from jquant_kernels.cpu.codegen import abi, jit, pool, targets
from jquant_kernels.cpu.codegen.flow import call, closure, finish, function, when
from jquant_kernels.cpu.codegen.isa import InstructionSet
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer, string
from jquant_kernels.cpu.codegen.values import Value

# The size that an axis must have, or None for any size above zero.
type Size = Value | int | None


class Frame:
    """Hands out a call's operands, results and attributes, each in order. A mismatch ends the call with an error."""

    def __init__(self, address: Value, kernel: str) -> None:
        self._frame, self._kernel = Pointer.at(address, abi.CALL_FRAME), kernel
        self._taken: dict[str, list[str]] = {"args": [], "rets": [], "attrs": []}

    def operand(self, name: str, dtype: DTypeLike, *shape: Size) -> tuple[Pointer, list[Value]]:
        return self._buffer("args", name, np.dtype(dtype), shape)

    def result(self, name: str, dtype: DTypeLike, *shape: Size) -> tuple[Pointer, list[Value]]:
        return self._buffer("rets", name, np.dtype(dtype), shape)

    def attribute(self, name: str, dtype: DTypeLike) -> Value:
        taken, problem = self._taken["attrs"], f"`{name}` must be one {np.dtype(dtype)}"
        assert all(earlier < name for earlier in taken), "XLA sorts attributes by name"
        scalar = self._next("attrs", name, abi.SCALAR)
        kind = (self._frame["attrs"]["types"].follow(abi.ENUM) + (len(taken) - 1)).load()
        self.require(
            kind.equals(abi.SCALAR_ATTRIBUTE) & scalar["dtype"].load().equals(abi.DTYPE_CODES[np.dtype(dtype)]), problem
        )
        return scalar["value"].follow(dtype).load()

    def require(self, condition: Value, problem: str) -> None:
        with when(~condition):
            message = string(f"jquant's {self._kernel} kernel: {problem}.").address
            finish(abi.call_api(self._frame, "create_error", message=message, errc=abi.INVALID_ARGUMENT))

    def parallel(
        self, count: Value, streamed: tuple[Pointer, Value] | None = None
    ) -> Callable[[Callable[[Value], None]], None]:
        """Runs the decorated function for each index below `count`, on several threads, and waits for them all.

        `streamed` is the start and the bytes of the weights that the tasks read in order, for reading ahead.
        """

        def run(body: Callable[[Value], None]) -> None:
            call(pool.RUN, self._frame, *closure(body), count, *(streamed or (0, 0)))

        return run

    def answer_metadata_query(self) -> None:
        """XLA calls a handler once without operands, to ask which version it was written for."""
        extension = self._frame["extension_start"].follow(abi.EXTENSION)
        with when(~extension.address.equals(0)), when(extension["type"].load().equals(abi.METADATA_EXTENSION)):
            metadata = extension["metadata"].follow(abi.METADATA)
            metadata["api_version"]["major_version"].store(abi.VERSION[0])
            metadata["api_version"]["minor_version"].store(abi.VERSION[1])
            metadata["traits"].store(0)
            finish()

    def _next(self, group: str, name: str, dtype: np.dtype) -> Pointer:
        index = len(self._taken[group])
        self._taken[group].append(name)
        self.require(self._frame[group]["size"].load() > index, f"`{name}` is missing")
        return (self._frame[group]["items"].follow(abi.ADDRESS) + index).follow(dtype)

    def _buffer(self, group: str, name: str, dtype: np.dtype, shape: Sequence[Size]) -> tuple[Pointer, list[Value]]:
        buffer = self._next(group, name, abi.BUFFER)
        is_right_kind = buffer["dtype"].load().equals(abi.DTYPE_CODES[dtype]) & buffer["rank"].load().equals(len(shape))
        self.require(is_right_kind, f"`{name}` must be {dtype} with {len(shape)} axes")
        sizes = [(buffer["dims"].follow(abi.SIZE) + axis).load() for axis in range(len(shape))]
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
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        fields = (f"{name}={value}" for name, value in values if value is not None and value is not False)
        return f"jquant.{type(self).__name__}({','.join(fields)})"

    def source(self) -> str:
        module = Module()
        with function(module, targets.ENTRY, 1) as (address,):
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
        """Gives the first result; any others are scratch space."""
        return self.call_all(operands, results, aliases, **attributes)[0]

    def call_all(
        self,
        operands: Sequence[jax.Array | None],
        results: Sequence[jax.ShapeDtypeStruct],
        aliases: Mapping[int, int] | None = None,
        **attributes: np.generic,
    ) -> Sequence[jax.Array]:
        """Operands that are None are left out."""
        with jit.LOCK:
            name = _register(self)
        target = jax.ffi.ffi_call(name, results, input_output_aliases=dict(aliases or {}))
        return target(*(operand for operand in operands if operand is not None), **attributes)


@functools.cache
def _register(handler: Handler) -> str:
    """Gives XLA's name for it. Two classes may share a name, as when one is defined again."""
    code = jit.cached_object(handler.source(), handler.isa)
    targets.register(name := f"{handler.name}#{hashlib.sha256(code).hexdigest()[:12]}", code)
    return name
