"""The CPU layout: panels of 16 rows, so that one vector holds a word of each of 16 outputs.

`codes` is uint32 `[..., panels, blocks, bits, 16]`, where a block is 32 columns. `scale` and `zero` are
`[..., panels, groups, 16]`. At 2, 4 and 8 bits the words are the portable ones, only moved. Other widths are split into
two planes of such widths, so that shifts and masks can spread any code over a byte.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.backend import Declined
from jquant_kernels.bits import AnyArray, pack_bits, packed_width, pad_to_multiple, unpack_bits
from jquant_kernels.cpu.codegen.isa import LANES
from jquant_kernels.cpu.codegen.vectors import FLOAT_DTYPES
from jquant_kernels.qarray import PORTABLE, QArray

BLOCK = 32
# A kernel takes a block in steps of four columns, one in each byte of a word.
STEPS = BLOCK // 4
# Packing works on about this many weights at a time, which keeps its temporaries in the cache.
_WEIGHTS_AT_ONCE = 1 << 19


@dataclasses.dataclass(frozen=True)
class Panels:
    backend: Literal["cpu"] = "cpu"


def plane_widths(bits: int) -> tuple[int, ...]:
    """The bits in each plane, the low ones first."""
    return {3: (2, 1), 5: (4, 1), 6: (4, 2)}.get(bits, (bits,))


def step_columns(bits: int) -> np.ndarray:
    """`[STEPS, 4]`: the columns of a block that each step finds in the four bytes of a word."""
    per_byte = 8 // plane_widths(bits)[0]
    return np.arange(BLOCK).reshape(-1, 4, per_byte).swapaxes(1, 2).reshape(STEPS, 4)


def blocks_per_group(weight: QArray) -> int:
    columns = weight.shape[-1]
    return -(-min(weight.format.group_size or columns, columns) // BLOCK)


def check_format(weight: QArray) -> None:
    """Declines what the layout cannot hold or the kernels cannot read."""
    format, columns = weight.format, weight.shape[-1]
    if format.bits > 8 or format.group_axis != "input":
        raise Declined("CPU kernels take codes of up to 8 bits, grouped along the input")
    if format.group_size and format.group_size < columns and format.group_size % BLOCK:
        raise Declined(f"CPU kernels take groups that are a multiple of {BLOCK}")
    zero_dtypes = FLOAT_DTYPES if format.zero == "shift" else (np.uint8,)
    if weight.scale.dtype not in FLOAT_DTYPES or (weight.zero is not None and weight.zero.dtype not in zero_dtypes):
        raise Declined("CPU kernels take scales and shifts in float32, float16 or bfloat16, and zero points in uint8")


def pack(weight: QArray) -> QArray:
    check_format(weight)
    format, columns = weight.format, weight.shape[-1]
    scale, zero = jax.tree.map(lambda leaf: _by_pieces(_to_panels, leaf, columns), (weight.scale, weight.zero))
    codes = _by_pieces(lambda rows: _to_panels(_to_words(rows, format.bits)), weight.codes, columns)
    codes = codes.reshape(*codes.shape[:-2], -1, format.bits, LANES)
    return dataclasses.replace(weight, codes=codes, scale=scale, zero=zero, layout=Panels())


def unpack(weight: QArray, rows: jax.Array | None) -> QArray:
    def to_rows(panels: AnyArray) -> AnyArray:
        if rows is not None:
            chosen = jnp.asarray(panels)[rows // LANES]
            return jnp.take_along_axis(chosen, (rows % LANES)[:, None, None], axis=2)[..., 0]
        return panels.mT.reshape(*panels.shape[:-3], -1, panels.shape[-2])[..., : weight.shape[-2], :]

    bits, columns = weight.format.bits, weight.shape[-1]
    words = weight.codes.reshape(*weight.codes.shape[:-3], -1, LANES)
    words, scale, zero = jax.tree.map(to_rows, (words, weight.scale, weight.zero))
    codes = _from_words(words, bits)[..., : packed_width(columns, bits)]
    shape = weight.shape if rows is None else (len(rows), columns)
    return dataclasses.replace(weight, codes=codes, scale=scale, zero=zero, shape=shape, layout=PORTABLE)


def _by_pieces(convert: Callable[[AnyArray], AnyArray], rows: AnyArray, columns: int) -> AnyArray:
    """Converts `[..., N, _]` to `[..., panels, _, LANES]`; on the host, a few panels at a time."""
    if not isinstance(rows, np.ndarray):
        return convert(rows)
    panels, step = -(-rows.shape[-2] // LANES), max(1, _WEIGHTS_AT_ONCE // (columns * LANES))
    result = None
    for expert in np.ndindex(rows.shape[:-2]):
        for first in range(0, panels, step):
            piece = convert(rows[expert][first * LANES : (first + step) * LANES])
            if result is None:
                result = np.empty((*rows.shape[:-2], panels, *piece.shape[1:]), piece.dtype)
            result[expert][first : first + step] = piece
    return result


def _to_panels(rows: AnyArray) -> AnyArray:
    rows = pad_to_multiple(rows, LANES, axis=-2)
    return rows.reshape(*rows.shape[:-2], -1, LANES, rows.shape[-1]).mT


def _high_plane_columns(bits: int) -> np.ndarray:
    """The column in each field of the high plane, such that a step finds the same columns in both planes."""
    return step_columns(bits).ravel()[np.argsort(step_columns(plane_widths(bits)[1]).ravel())]


def _to_words(stream: AnyArray, bits: int) -> AnyArray:
    """Portable rows of bytes to rows of words, `bits` of them for each block."""
    stream = pad_to_multiple(stream, 4 * bits)
    if len(plane_widths(bits)) == 2:
        low, high = plane_widths(bits)
        codes = unpack_bits(stream.reshape(-1, 4 * bits), bits, BLOCK)
        planes = [pack_bits(codes & (1 << low) - 1, low), pack_bits((codes >> low)[:, _high_plane_columns(bits)], high)]
        stream = stream.__array_namespace__().concat(planes, axis=1).reshape(stream.shape)
    return _view(stream, np.uint32)


def _from_words(words: AnyArray, bits: int) -> AnyArray:
    stream = _view(words, np.uint8)
    if len(plane_widths(bits)) == 1:
        return stream
    low, high = plane_widths(bits)
    blocks = stream.reshape(-1, 4 * bits)
    high_bits = unpack_bits(blocks[:, 4 * low :], high, BLOCK)[:, np.argsort(_high_plane_columns(bits))]
    return pack_bits(unpack_bits(blocks[:, : 4 * low], low, BLOCK) | high_bits << low, bits).reshape(stream.shape)


def _view(array: AnyArray, dtype: type[np.generic]) -> AnyArray:
    return (np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array).view(dtype)
