"""The one quantized array type and its portable layout."""

import dataclasses
from typing import Literal, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.bits import AnyArray, pack_bits
from jquant_kernels.errors import OperandError

CodeKind = Literal["int", "table", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"]
BackendName = Literal["cpu", "gpu", "tpu", "reference"]

_INTEGER_BITS = (2, 3, 4, 5, 6, 8, 16)
TABLE_SIZE = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class QFormat:
    """How codes become weights.

    A code is an unsigned field of `bits` bits. Its `kind` gives it a value: itself, an entry of a 16-entry table, or
    the fp8 number with those bits. `group_size` neighbours along `group_axis` share a scale; None means the whole
    axis, and the last group may be short. Then, by `zero`:

    - None: `value * scale`, where integer codes first lose `2 ** (bits - 1)`
    - "point": `(code - zero) * scale`, with an unsigned integer zero for each group
    - "shift": `code * scale - zero`, with a float zero for each group
    """

    bits: int
    kind: CodeKind = "int"
    group_size: int | None = None
    group_axis: Literal["input", "output"] = "input"
    zero: Literal["point", "shift"] | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(CodeKind):
            raise OperandError(f"Unknown kind of code {self.kind!r}; use one of {', '.join(get_args(CodeKind))}.")
        widths = {"int": _INTEGER_BITS, "table": (4,)}.get(self.kind, (8,))
        if self.bits not in widths:
            raise OperandError(
                f"Codes of kind {self.kind!r} have {' or '.join(map(str, widths))} bits, not {self.bits}."
            )
        if self.group_size is not None and self.group_size < 1:
            raise OperandError(f"group_size is {self.group_size}; use a positive size, or None for whole rows.")
        if self.group_axis not in ("input", "output"):
            raise OperandError(f"group_axis is {self.group_axis!r}; use 'input' or 'output'.")
        if self.zero not in (None, "point", "shift"):
            raise OperandError(f"zero is {self.zero!r}; use 'point', 'shift' or None.")
        if self.zero and self.kind != "int":
            raise OperandError(f"Codes of kind {self.kind!r} take no zero; only integer codes do.")

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales and zeros of a `[..., N, K]` matrix."""
        axis = -1 if self.group_axis == "input" else -2
        groups = list(shape)
        groups[axis] = -(-shape[axis] // (self.group_size or shape[axis]))
        return tuple(groups)

    def __str__(self) -> str:
        codes = f"{self.kind}{self.bits}" if self.kind in ("int", "table") else self.kind
        groups = f"g{self.group_size}" if self.group_size else "channel"
        axis = "along-output" if self.group_axis == "output" else None
        return "/".join(filter(None, (codes, groups, axis, self.zero)))


class Layout(Protocol):
    """How a QArray's leaves are arranged: a frozen, hashable value that belongs to one backend."""

    @property
    def backend(self) -> BackendName: ...


@dataclasses.dataclass(frozen=True)
class Portable:
    """The layout that is saved and that the reference reads.

    `codes` is uint8 `[..., N, ceil(K * bits / 8)]`, each row a little-endian bit stream. `scale` and `zero` have
    `QFormat.scale_shape`.
    """

    backend: BackendName = "reference"


PORTABLE = Portable()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class QArray:
    """A quantized matrix `[N, K]` with one row per output or token, or a stack of experts `[E, N, K]`.

    Build one with `from_codes`: JAX rebuilds pytrees around placeholders, so the constructor checks nothing. In every
    layout, each leaf of a stack but `table` leads with the expert axis.

    Attributes:
        order: int32 `[..., K]`. Stored column `j` multiplies input `order[j]`; groups run over stored columns.
        table: float32 `[16]`, the values of table codes.
    """

    codes: AnyArray
    scale: AnyArray
    zero: AnyArray | None = None
    order: AnyArray | None = None
    table: AnyArray | None = None
    format: QFormat = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(default=PORTABLE, metadata={"static": True})

    @classmethod
    def from_codes(
        cls,
        codes: AnyArray,
        scale: AnyArray,
        format: QFormat,
        *,
        zero: AnyArray | None = None,
        order: AnyArray | None = None,
        table: AnyArray | None = None,
    ) -> "QArray":
        """Packs unsigned `codes` `[..., N, K]` into the portable layout.

        `scale` and `zero` broadcast to `format.scale_shape`, so a scalar stands for a per-tensor scale.
        """
        shape = tuple(codes.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            raise OperandError(f"codes have shape {shape}; expected a non-empty [N, K] or [experts, N, K].")
        _check_unsigned("codes", codes, format.bits)
        for name, leaf, needed in (("zero", zero, format.zero is not None), ("table", table, format.kind == "table")):
            if (leaf is not None) != needed:
                raise OperandError(f"Format {format} {'needs a' if needed else 'takes no'} `{name}`.")
        if zero is not None:
            if format.zero == "point":
                _check_unsigned("zero", zero, 8 if format.bits <= 8 else 16)
                zero = zero.astype(np.uint8 if format.bits <= 8 else np.uint16)
            zero = _per_group("zero", zero, format.scale_shape(shape), is_float=format.zero == "shift")
        if table is not None and table.shape != (TABLE_SIZE,):
            raise OperandError(f"table has shape {table.shape}; expected ({TABLE_SIZE},).")
        if order is not None:
            _check_order(order, shape)
        return cls(
            codes=pack_bits(codes, format.bits),
            scale=_per_group("scale", scale, format.scale_shape(shape), is_float=True),
            zero=zero,
            order=None if order is None else order.astype(np.int32),
            table=None if table is None else table.astype(np.float32),
            format=format,
            shape=shape,
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def expert(self, index: int | jax.Array) -> "QArray":
        """One matrix of a stack, in the stack's layout."""
        stacked = dataclasses.replace(self, table=None, shape=self.shape[1:])
        return dataclasses.replace(jax.tree.map(lambda leaf: leaf[index], stacked), table=self.table)


def _check_unsigned(name: str, array: AnyArray, bits: int) -> None:
    if not jnp.issubdtype(array.dtype, jnp.unsignedinteger):
        raise OperandError(f"{name} must have an unsigned integer dtype, not {array.dtype}.")
    if isinstance(array, jax.core.Tracer) or array.dtype.itemsize * 8 <= bits:
        return
    # On the host, since inside a trace even a concrete array's maximum would be traced.
    if (largest := int(np.asarray(array).max())) >> bits:
        raise OperandError(f"{name} must fit in {bits} bits, but the largest is {largest}.")


def _per_group(name: str, array: AnyArray, shape: tuple[int, ...], *, is_float: bool) -> AnyArray:
    if is_float and not jnp.issubdtype(array.dtype, jnp.floating):
        raise OperandError(f"{name} must have a float dtype, not {array.dtype}.")
    if array.dtype == np.float64:
        array = array.astype(np.float32)
    fits = array.ndim == len(shape) and all(size in (1, full) for size, full in zip(array.shape, shape, strict=True))
    if array.ndim and not fits:
        raise OperandError(f"{name} has shape {array.shape}; the format needs {shape} or a scalar.")
    return array if array.shape == shape else array.__array_namespace__().broadcast_to(array, shape).copy()


def _check_order(order: AnyArray, shape: tuple[int, ...]) -> None:
    expected = (*shape[:-2], shape[-1])
    if order.shape != expected:
        raise OperandError(f"order has shape {order.shape}; expected {expected}.")
    if not isinstance(order, jax.core.Tracer) and (np.sort(order) != np.arange(shape[-1])).any():
        raise OperandError(f"order must be a permutation of 0 to {shape[-1] - 1}.")
