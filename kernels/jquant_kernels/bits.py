"""Little-endian bit streams along the last axis, for NumPy and JAX arrays alike."""

import math
from typing import Any

import numpy as np

# A NumPy array on the host or a JAX array, traced or not. Packing code takes both and returns the same kind.
type AnyArray = Any


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def pad_to_multiple(array: AnyArray, multiple: int, axis: int = -1, value: float = 0) -> AnyArray:
    missing = -array.shape[axis] % multiple
    if not missing:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, missing)
    return array.__array_namespace__().pad(array, widths, constant_values=value)


def packed_width(count: int, bits: int) -> int:
    """Bytes that `count` fields take."""
    return -(-count * bits // 8)


def pack_bits(fields: AnyArray, bits: int) -> AnyArray:
    """Unsigned fields `[..., K]` to uint8 `[..., ceil(K * bits / 8)]`; field 0 is the low bits of byte 0."""
    return _recut(fields, bits, 8, packed_width(fields.shape[-1], bits))


def unpack_bits(packed: AnyArray, bits: int, count: int) -> AnyArray:
    """The first `count` fields of each stream: uint8, or uint16 for fields above 8 bits."""
    return _recut(packed, 8, bits, count)


def _recut(fields: AnyArray, old_bits: int, new_bits: int, count: int) -> AnyArray:
    """Cuts a stream of `old_bits` fields into `count` fields of `new_bits`."""
    dtype = np.uint8 if new_bits <= 8 else np.uint16
    if old_bits == new_bits:
        return fields[..., :count].astype(dtype, copy=False)
    period = math.lcm(old_bits, new_bits)
    old_count, new_count = period // old_bits, period // new_bits
    fields = pad_to_multiple(fields, old_count)
    periods = fields.shape[-1] // old_count
    runs = fields.reshape(*fields.shape[:-1], periods, old_count)

    def cut(start: int) -> AnyArray:
        field: AnyArray = None
        for index in range(start // old_bits, (start + new_bits - 1) // old_bits + 1):
            shift = index * old_bits - start
            part = runs[..., index].astype(dtype) << shift if shift >= 0 else (runs[..., index] >> -shift).astype(dtype)
            field = part if field is None else field | part
        return field & dtype((1 << new_bits) - 1)

    stacked = fields.__array_namespace__().stack([cut(start) for start in range(0, period, new_bits)], axis=-1)
    return stacked.reshape(*fields.shape[:-1], periods * new_count)[..., :count]
