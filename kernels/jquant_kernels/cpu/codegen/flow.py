"""Branches, loops and calls in the generated code. Between functions, every argument and result is a 64-bit word."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jquant_kernels.cpu.codegen.module import CAPTURED, Module, current, emit, listed
from jquant_kernels.cpu.codegen.pointers import CACHE_LINE, Pointer, Variable
from jquant_kernels.cpu.codegen.values import Operand, Value, instruction, unify


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    inside, after = current().module.fresh("then"), current().module.fresh("after")
    emit(f"br {condition}, label %{inside}, label %{after}", f"{inside}:")
    yield
    emit(f"br label %{after}", f"{after}:")


@contextlib.contextmanager
def repeat() -> Iterator[Callable[[Value], None]]:
    """Repeats the block. Gives a function that leaves it if a condition holds."""
    start, after = current().module.fresh("repeat"), current().module.fresh("after")

    def leave_if(condition: Value) -> None:
        rest = current().module.fresh("rest")
        emit(f"br {condition}, label %{after}, label %{rest}", f"{rest}:")

    emit(f"br label %{start}", f"{start}:")
    yield leave_if
    emit(f"br label %{start}", f"{after}:")


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """A `range` that runs in the generated code: the Python loop's body is passed once."""
    counter = Variable(start)
    with repeat() as leave_if:
        index = counter.value
        leave_if(index >= stop)
        yield index
        counter.value = index + step


def finish(result: Operand = 0) -> None:
    """Returns from the function."""
    emit(f"ret {unify(result)[0]}", current().module.fresh("unreached") + ":")


@contextlib.contextmanager
def function(module: Module, name: str, arity: int) -> Iterator[list[Value]]:
    """Defines an exported function, and gives its arguments."""
    names = [f"%argument{index}" for index in range(arity)]
    with module.define(f"i64 @{name}({listed([f'i64 {each}' for each in names])})") as defined:
        yield [Value(each, np.int64, owner=defined) for each in names]
        emit("ret i64 0")


def closure(body: Callable[[Value], None]) -> tuple[Pointer, Pointer]:
    """Gives `body` as a function `(captured, index)`, and `captured`. It may read the current function's values."""
    parent = current()
    name = parent.module.fresh("@task")
    with parent.module.define(f"internal i64 {name}(ptr {CAPTURED}, i64 %index)", parent) as task:
        body(Value("%index", np.int64, owner=task))
        emit("ret i64 0")
    parent.entry.append(f"{task.frame} = alloca [{task.frame_bytes} x i8], align {CACHE_LINE}")
    return Pointer(name, np.uint8), Pointer(task.frame, np.uint8, parent)


def call(callee: Pointer | str, *arguments: Value | int | Pointer) -> Value:
    """Calls a function by its address, or one from outside the module by its name."""
    words = [each.address if isinstance(each, Pointer) else unify(each)[0] for each in arguments]
    if isinstance(callee, str):
        current().module.add(f"declare i64 @{callee}({listed(['i64'] * len(words))})")
        callee = Pointer(f"@{callee}", np.uint8)
    return instruction(f"call i64 {str(callee).removeprefix('ptr ')}({listed(words)})", np.int64)
