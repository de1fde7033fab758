"""The text of the LLVM module that is being written."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

# What a task finds its parent's values in.
CAPTURED = "%captured"


class Module:
    def __init__(self) -> None:
        self._items: dict[str, None] = {}
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, item: str) -> None:
        """Adds a definition or declaration, once."""
        self._items[item] = None

    @contextlib.contextmanager
    def define(self, header: str, parent: "Function | None" = None) -> Iterator["Function"]:
        """Directs instructions to a new function."""
        function = Function(module=self, parent=parent, frame=self.fresh("%frame"))
        token = _CURRENT.set(function)
        try:
            yield function
        finally:
            _CURRENT.reset(token)
        self.add("\n".join([f"define {header} nounwind {{", *function.entry, *function.body, "}"]))

    def __str__(self) -> str:
        return "\n".join(self._items)


@dataclasses.dataclass(kw_only=True, eq=False)
class Function:
    """A function that is being written.

    One with a `parent` is a closure. The parent's values that it uses are copied through `frame`, a piece of the
    parent's stack.
    """

    module: Module
    parent: "Function | None"
    frame: str
    frame_bytes: int = 0
    entry: list[str] = dataclasses.field(default_factory=list)
    body: list[str] = dataclasses.field(default_factory=list)
    captures: dict[str, str] = dataclasses.field(default_factory=dict)

    def assign(self, instruction: str, *, at_entry: bool = False) -> str:
        name = self.module.fresh("%v")
        (self.entry if at_entry else self.body).append(f"{name} = {instruction}")
        return name

    def capture(self, name: str, type: str, size: int) -> str:
        """This function's name for a value of its parent."""
        assert self.parent is not None, f"{name} belongs to another function"
        if name not in self.captures:
            outside = self.parent.assign(f"getelementptr i8, ptr {self.frame}, i64 {self.frame_bytes}")
            self.parent.body.append(f"store {type} {name}, ptr {outside}, align 1")
            inside = self.assign(f"getelementptr i8, ptr {CAPTURED}, i64 {self.frame_bytes}", at_entry=True)
            self.captures[name] = self.assign(f"load {type}, ptr {inside}, align 1", at_entry=True)
            self.frame_bytes += size
        return self.captures[name]


_CURRENT: contextvars.ContextVar[Function] = contextvars.ContextVar("function")


def current() -> Function:
    return _CURRENT.get()


def emit(*lines: str) -> None:
    current().body.extend(lines)


def listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
