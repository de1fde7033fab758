"""The arrangements of bits, groups and blocks that several formats use."""

import numpy as np

from jquant.checkpoints.formats.base import Stored
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import pack_bits, unpack_bits

_INTERLEAVED_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def as_bytes(words: np.ndarray) -> np.ndarray:
    """The bit stream of each row."""
    return np.ascontiguousarray(words).view(np.uint8)


def fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    return unpack_bits(as_bytes(words), bits, count)


def nibbles(words: np.ndarray, *, interleaved: bool) -> np.ndarray:
    """All 4-bit fields of int32 rows. AWQ's interleave puts a word's even elements before its odd ones."""
    codes = fields(words, 4, 8 * words.shape[-1])
    return codes.reshape(-1, 8)[:, _INTERLEAVED_PLACES].reshape(codes.shape) if interleaved else codes


def transposed_nibbles(codes: np.ndarray) -> np.ndarray:
    """The bit stream of each column of 4-bit codes. Packing first halves what must be transposed."""
    if len(codes) % 2:
        return pack_bits(codes.T, 4)
    return (codes[0::2] | codes[1::2] << 4).T


def offset_binary(signed: np.ndarray, bits: int) -> np.ndarray:
    """int8 values as unsigned codes."""
    return signed.view(np.uint8) + np.uint8(1 << (bits - 1))


def sorted_by_group(
    layer: Stored, stream: np.ndarray, bits: int, groups: np.ndarray, group_size: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows with the columns of each group side by side, and the order of the inputs if that moved any."""
    order = np.argsort(groups, kind="stable")
    if (groups[order] != np.arange(len(groups)) // group_size).any():
        layer.contradicts(f"its g_idx does not form groups of {group_size}")
    if (order == np.arange(len(groups))).all():
        return stream, None
    return pack_bits(unpack_bits(stream, bits, len(groups)).take(order, axis=1), bits), order.astype(np.int32)


def blocks_to_rows(per_block: np.ndarray, block_rows: int, rows: int) -> np.ndarray:
    return per_block[np.arange(rows) // block_rows]


def float8_matrix(layer: Stored, weight: np.ndarray, scale: np.ndarray, group_size: int | None = None) -> QArray:
    if weight.dtype.name not in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"):
        layer.contradicts(f"its weight has dtype {weight.dtype} in place of an fp8 type")
    format = QFormat(bits=8, kind=weight.dtype.name, group_size=group_size)  # type: ignore[arg-type]
    return layer.matrix(as_bytes(weight), weight.shape[1], scale, format)


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """E8M0 bytes as bfloat16, which holds them all."""
    return exponents.view("float8_e8m0fnu").astype(np.float32).astype("bfloat16")
