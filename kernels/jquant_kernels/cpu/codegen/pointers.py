"""Memory in the generated code."""

from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from jquant_kernels.cpu.codegen.module import Function, current, emit
from jquant_kernels.cpu.codegen.values import Operand, Value, constant, effect, instruction, type_name, unify

CACHE_LINE = 64


class Pointer:
    """Points at elements of `dtype`. With a structured dtype, indexing by name points at a field."""

    def __init__(self, name: str, dtype: DTypeLike, owner: Function | None = None) -> None:
        self._name, self._owner = name, owner
        self.dtype = np.dtype(dtype)

    @classmethod
    def at(cls, address: Value, dtype: DTypeLike) -> "Pointer":
        return cls(current().assign(f"inttoptr {address} to ptr"), dtype, current())

    @property
    def address(self) -> Value:
        return instruction(f"ptrtoint {self} to i64", np.int64)

    def __str__(self) -> str:
        return "ptr " + (self._name if self._owner in (None, current()) else current().capture(self._name, "ptr", 8))

    def __add__(self, count: Operand) -> "Pointer":
        step = f"getelementptr [{self.dtype.itemsize} x i8], {self}, {unify(count)[0]}"
        return Pointer(current().assign(step), self.dtype, current())

    def __getitem__(self, field: str) -> "Pointer":
        assert self.dtype.fields is not None
        dtype, offset = self.dtype.fields[field][:2]
        return (self.view(np.uint8) + offset).view(dtype.base)

    def view(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self._name, dtype, self._owner)

    def load(self, lanes: int = 0) -> Value:
        return instruction(f"load {type_name(self.dtype, lanes)}, {self}, align 1", self.dtype, lanes)

    def store(self, value: Operand) -> None:
        emit(f"store {self._element(value)}, {self}, align 1")

    def follow(self, dtype: DTypeLike) -> "Pointer":
        """The pointer whose address is stored here."""
        return Pointer.at(self.load(), dtype)

    def gather(self, indices: Value) -> Value:
        result, lanes = type_name(self.dtype, indices.lanes), indices.lanes
        addresses = current().assign(f"getelementptr {type_name(self.dtype)}, {self}, {indices}")
        arguments = f"<{lanes} x ptr> align 1 {addresses}, {constant(1, np.bool_, lanes)}, {result} poison"
        return instruction(f"call {result} @llvm.masked.gather({arguments})", self.dtype, lanes)

    def prefetch(self) -> None:
        """Asks for this line in the second-level cache. The address need not be valid."""
        effect("prefetch", self, "i32 0", "i32 2", "i32 1")

    def pin(self) -> None:
        """LLVM must take what is stored here as changed, and so cannot move it to registers."""
        emit(f'call void asm sideeffect "", "r,~{{memory}}"({self})')

    def copy_from(self, source: "Pointer", count: Operand) -> None:
        effect("memcpy", self, source, unify(count)[0] * self.dtype.itemsize, "i1 false")

    def clear(self, count: Operand) -> None:
        effect("memset", self, "i8 0", unify(count)[0] * self.dtype.itemsize, "i1 false")

    def atomic_load(self) -> Value:
        return instruction(f"load atomic i64, {self} seq_cst, align 8", self.dtype)

    def atomic_store(self, value: Operand) -> None:
        """Publishes `value` after all earlier writes."""
        emit(f"store atomic {self._element(value)}, {self} release, align 8")

    def atomic(self, operation: Literal["add", "xchg"], value: Operand) -> Value:
        """Gives the value from before the operation."""
        return instruction(f"atomicrmw {operation} {self}, {self._element(value)} seq_cst", self.dtype)

    def compare_and_swap(self, old: Operand, new: Operand) -> Value:
        """Gives whether the swap took place."""
        pair = current().assign(f"cmpxchg {self}, {self._element(old)}, {self._element(new)} seq_cst seq_cst")
        return instruction(f"extractvalue {{i64, i1}} {pair}, 1", np.bool_)

    def _element(self, value: Operand) -> Value:
        element = value if isinstance(value, Value) else constant(value, self.dtype)
        assert element.dtype == self.dtype, (element.dtype, self.dtype)
        return element


def stack(dtype: DTypeLike, count: int = 1) -> Pointer:
    """Uninitialized room for `count` elements, for as long as the function runs."""
    room = f"alloca [{np.dtype(dtype).itemsize * count} x i8], align {CACHE_LINE}"
    return Pointer(current().assign(room, at_entry=True), dtype, current())


def spilled(vector: Value) -> Pointer:
    """Puts a vector on the stack, where a loop can index it."""
    room = stack(vector.dtype, vector.lanes)
    room.store(vector)
    return room


def static(name: str, dtype: DTypeLike) -> Pointer:
    """A zeroed global of the module."""
    size = np.dtype(dtype).itemsize
    current().module.add(f"@{name} = internal global [{size} x i8] zeroinitializer, align {2 * CACHE_LINE}")
    return Pointer(f"@{name}", dtype)


def string(text: str) -> Pointer:
    name = current().module.fresh("@text")
    current().module.add(f'{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"')
    return Pointer(name, np.uint8)


class Variable:
    """A value that changes across branches and iterations. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        (value,) = unify(initial)
        self._lanes = value.lanes
        self._slot = Pointer(current().assign(f"alloca {value.type}", at_entry=True), value.dtype, current())
        self.value = value

    @property
    def value(self) -> Value:
        return self._slot.load(self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._slot.store(value.splat(self._lanes))


class Cursor:
    """A pointer that a loop moves on. In a long loop, LLVM would compute each address anew from the index."""

    def __init__(self, start: Pointer) -> None:
        self._dtype, self._address = start.dtype, Variable(start.address)

    def take(self, count: Operand) -> Pointer:
        """Gives the present place, and moves `count` elements on."""
        place = Pointer.at(self._address.value, self._dtype)
        self._address.value = (place + count).address
        return place
