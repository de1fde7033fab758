"""Scalars and vectors whose operators emit instructions, in the manner of NumPy's."""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from jquant_kernels.cpu.codegen.module import Function, current, emit, listed

type Operand = Value | int | float


def type_name(dtype: np.dtype, lanes: int = 0) -> str:
    element = "i1" if dtype.kind == "b" else {"f2": "half", "f4": "float"}.get(dtype.str[1:], f"i{dtype.itemsize * 8}")
    return f"<{lanes} x {element}>" if lanes else element


def _operator(
    signed: str, unsigned: str = "", real: str = "", *, swap: bool = False
) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = unify(other, self) if swap else unify(self, other)
        opcode = {"i": signed, "f": real}.get(left.dtype.kind, unsigned or signed)
        return instruction(f"{opcode} {left}, {right.name}", np.bool_ if "cmp" in opcode else left.dtype, left.lanes)

    return apply


class Value:
    """A number in the generated code: a scalar if `lanes` is 0, else a vector. `str` gives it as a typed operand.

    `//` and `%` are for numbers that are not negative.
    """

    def __init__(self, name: str, dtype: DTypeLike, lanes: int = 0, owner: Function | None = None) -> None:
        self._name, self._owner = name, owner
        self.dtype, self.lanes = np.dtype(dtype), lanes
        self.type = type_name(self.dtype, lanes)

    @property
    def name(self) -> str:
        if self._owner in (None, current()):
            return self._name
        return current().capture(self._name, self.type, self.nbytes)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * max(self.lanes, 1)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A generated value is not known until run time; use `when` or `where`.")

    __add__ = __radd__ = _operator("add", real="fadd")
    __sub__ = _operator("sub", real="fsub")
    __rsub__ = _operator("sub", real="fsub", swap=True)
    __mul__ = __rmul__ = _operator("mul", real="fmul")
    __truediv__ = _operator("", real="fdiv")
    __rtruediv__ = _operator("", real="fdiv", swap=True)
    __floordiv__ = _operator("udiv")
    __rfloordiv__ = _operator("udiv", swap=True)
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("ashr", "lshr")
    __lt__ = _operator("icmp slt", "icmp ult", "fcmp olt")
    __le__ = _operator("icmp sle", "icmp ule", "fcmp ole")
    __gt__ = _operator("icmp sgt", "icmp ugt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "icmp uge", "fcmp oge")
    equals = _operator("icmp eq", real="fcmp oeq")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self, self)

    def __divmod__(self, other: Operand) -> tuple["Value", "Value"]:
        return self // other, self % other

    def __getitem__(self, lane: int) -> "Value":
        return instruction(f"extractelement {self}, i32 {lane}", self.dtype)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Converts between integers, or between floats, or from an integer to a float."""
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            resize = "fpext" if dtype.itemsize > self.dtype.itemsize else "fptrunc"
            opcode = {"f": resize, "i": "sitofp"}.get(self.dtype.kind, "uitofp")
        elif dtype.itemsize > self.dtype.itemsize or self.dtype.kind == "b":
            opcode = "sext" if self.dtype.kind == "i" else "zext"
        else:
            opcode = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return instruction(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def view(self, dtype: DTypeLike) -> "Value":
        lanes = self.lanes and self.nbytes // np.dtype(dtype).itemsize
        return instruction(f"bitcast {self} to {type_name(np.dtype(dtype), lanes)}", dtype, lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        single = instruction(f"insertelement {type_name(self.dtype, 1)} poison, {self}, i32 0", self.dtype, 1)
        return single.shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`, or by zeros."""
        other = constant(0, self.dtype, self.lanes) if other is None else other
        return instruction(f"shufflevector {self}, {other}, {vector(lanes, np.int32)}", self.dtype, len(lanes))

    def split(self, count: int) -> list["Value"]:
        size = self.lanes // count
        return [self.shuffle(range(start, start + size)) for start in range(0, self.lanes, size)]

    def sum(self) -> "Value":
        return self._reduce(Value.__add__)

    def max(self) -> "Value":
        return self._reduce(maximum)

    def all(self) -> "Value":
        return self._reduce(Value.__and__)

    def _reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        return self[0] if self.lanes == 1 else combine(*self.split(2))._reduce(combine)


def instruction(text: str, dtype: DTypeLike, lanes: int = 0) -> Value:
    return Value(current().assign(text), dtype, lanes, current())


def constant(number: float, dtype: DTypeLike = np.int64, lanes: int = 0) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        literal = "0x" + struct.pack(">d", float(np.array(number, dtype))).hex()
    else:
        literal = str(bool(number)).lower() if dtype.kind == "b" else str(int(number))
    return Value(f"splat ({type_name(dtype)} {literal})" if lanes else literal, dtype, lanes)


def vector(numbers: Sequence[int], dtype: DTypeLike) -> Value:
    element = type_name(np.dtype(dtype))
    return Value(f"<{listed([f'{element} {number}' for number in numbers])}>", dtype, len(numbers))


def unify(*operands: Operand) -> list[Value]:
    """Gives Python numbers the dtype of the other operands, or int64, and spreads scalars over the lanes."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [constant(0)]
    dtype, lanes = values[0].dtype, max(value.lanes for value in values)
    assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
    return [each.splat(lanes) if isinstance(each, Value) else constant(each, dtype, lanes) for each in operands]


def intrinsic(name: str, like: Value, *arguments: object) -> Value:
    """Calls an LLVM intrinsic whose result has the type of `like`."""
    return instruction(f"call {like.type} @llvm.{name}({listed(arguments)})", like.dtype, like.lanes)


def effect(name: str, *arguments: object) -> None:
    """Calls an LLVM intrinsic that has no result."""
    emit(f"call void @llvm.{name}({listed(arguments)})")


def hidden(value: Value, register: str, *, in_order: bool = False) -> Value:
    """The same, in that class of register, where LLVM cannot see it. Those `in_order` are also computed in turn."""
    text = f'call {value.type} asm {"sideeffect " * in_order}"", "={register},0"({value})'
    return instruction(text if in_order else f"{text} memory(none) nounwind willreturn", value.dtype, value.lanes)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    first, second = (value.splat(value.lanes or condition.lanes) for value in unify(chosen, otherwise))
    return instruction(f"select {condition}, {first}, {second}", first.dtype, first.lanes)


def maximum(first: Operand, second: Operand) -> Value:
    """Gives `second` if either is NaN."""
    left, right = unify(first, second)
    return where(left > right, left, right)


def minimum(first: Operand, second: Operand) -> Value:
    """Gives `second` if either is NaN."""
    left, right = unify(first, second)
    return where(left < right, left, right)


def ceil_div(count: Value, size: Operand) -> Value:
    return (count + size - 1) // size


def multiply_add(first: Operand, second: Operand, addend: Operand) -> Value:
    """`first * second + addend`, fused where the processor can."""
    operands = unify(first, second, addend)
    return intrinsic("fmuladd", operands[0], *operands)


def add_all(values: Sequence[Value]) -> Value:
    return functools.reduce(Value.__add__, values)


def concatenate(parts: Sequence[Value]) -> Value:
    """Joins vectors of one size, whose number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)
