"""Reads the pickles that `torch.save` makes of tensors. It can build containers and tensor records, and nothing else.

`pickletools` only decodes the operations. No name in the file is imported or called, and `pickle` itself, which trusts
sizes in the stream, never sees it.
"""

import dataclasses
import io
import itertools
import pickletools
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and the fp8 types)
import numpy as np

from jquant.checkpoints import limits

_STORAGES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_DTYPES = {
    **{f"{module}.{name}": dtype for name, dtype in _STORAGES.items() for module in ("torch", "torch.cuda")},
    **{f"torch.{name}": name for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu")},
    **{f"torch.uint{bits}": f"uint{bits}" for bits in (16, 32, 64)},
    "torch.storage.UntypedStorage": "uint8",
}
_REBUILDERS = ("tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state")
_FUNCTIONS = {"collections.OrderedDict", *(f"torch._utils._rebuild_{name}" for name in _REBUILDERS)}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
# Python 2's strings.
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING"}


class ForeignCodeError(ValueError):
    """The pickle names something that is no part of a tensor."""


@dataclasses.dataclass(frozen=True)
class Storage:
    key: str
    dtype: np.dtype
    size: int


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor. `offset` and `strides` count elements of `dtype`."""

    storage: Storage
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Function:
    name: str


def unpickle(stream: io.BytesIO, storages: dict[str, Storage]) -> Any:
    """The next object in `stream`, whose storages are added to `storages`. Damage gives a ValueError or LookupError."""
    stacks: list[list[Any]] = [[]]
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in itertools.islice(pickletools.genops(stream), limits.PICKLE_OPERATIONS):
        stack = stacks[-1]
        match opcode.name:
            case "STOP":
                return stack.pop()
            case "PROTO" | "FRAME":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                stacks.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(_pop(stack, len(opcode.stack_before))))
            case "TUPLE":
                stacks[-2].append(tuple(stacks.pop()))
            case "APPEND" | "APPENDS":
                items = stacks.pop() if opcode.name == "APPENDS" else _pop(stack, 1)
                _expect(stacks[-1][-1], list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = stacks.pop() if opcode.name == "SETITEMS" else _pop(stack, 2)
                _expect(stacks[-1][-1], dict).update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL":
                stack.append(_named(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(_named(".".join(_expect(part, str) for part in _pop(stack, 2))))
            case "REDUCE":
                stack.append(_build(*_pop(stack, 2)))
            case "BUILD":
                # A state dict's `_metadata`, which holds only the versions of modules.
                stack.pop()
                _expect(stack[-1], dict)
            case "BINPERSID":
                storage = _storage(stack.pop())
                stack.append(storages.setdefault(storage.key, storage))
            case name:
                raise ForeignCodeError(f"the operation {name}")
    raise ValueError(f"it has over {limits.PICKLE_OPERATIONS:,} operations")


def _pop(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"it has a {type(value).__name__} in place of a {kind.__name__}")
    return value


def _key(value: Any) -> str:
    # Hashing a nested tuple can take forever, or overflow the stack.
    return str(value) if isinstance(value, int) else _expect(value, str)


def _counts(values: Any) -> tuple[int, ...]:
    if len(_expect(values, tuple)) > limits.AXES or not all(0 <= _expect(value, int) < 2**56 for value in values):
        raise ValueError("it has a tensor with an absurd shape")
    return tuple(map(int, values))


def _named(name: str) -> np.dtype | _Function:
    if name in _DTYPES:
        return np.dtype(_DTYPES[name])
    if name in _FUNCTIONS:
        return _Function(name.rpartition(".")[2])
    raise ForeignCodeError(f"{name!r:.100}")


def _build(function: Any, arguments: Any) -> dict[str, Any] | View:
    match _expect(function, _Function).name, _expect(arguments, tuple):
        case "OrderedDict", ():
            return {}
        case "OrderedDict", (list() as pairs,):
            # Python 2 passes the items. They are taken out, or a file could have one long list copied without end.
            return {_key(key): value for key, value in (_expect(pair, list) for pair in _pop(pairs, len(pairs)))}
        case "_rebuild_parameter" | "_rebuild_parameter_with_state", _:
            return _expect(arguments[0], View)
        case name, _ if name.startswith("_rebuild_tensor"):
            storage, offset, shape, strides = arguments[:4]
            dtype = _expect(arguments[6], np.dtype) if name.endswith("v3") else _expect(storage, Storage).dtype
            # The last argument marks views that PyTorch negates or conjugates when it reads them.
            if any(arguments[7 if name.endswith("v3") else 6 :][:1]) or len(_counts(shape)) != len(_counts(strides)):
                raise ValueError("it has a tensor that is no plain view of its storage")
            return View(_expect(storage, Storage), dtype, _counts((offset,))[0], _counts(shape), _counts(strides))
    raise ValueError("it calls a function with the wrong arguments")


def _storage(identity: Any) -> Storage:
    match identity:
        case ("storage", np.dtype() as dtype, key, _, count) | ("storage", np.dtype() as dtype, key, _, count, None):
            return Storage(_key(key), dtype, _counts((count,))[0] * dtype.itemsize)
    raise ValueError("it refers to something that is no storage")
