"""Intel's matrix unit: eight registers, each a tile of up to 16 rows of 64 bytes, and products of whole tiles."""

import contextlib
import ctypes
import math
import sys
from collections.abc import Iterator, Mapping

import numpy as np

from jquant_kernels.cpu.codegen.pointers import Pointer, spilled
from jquant_kernels.cpu.codegen.values import (
    Operand,
    Value,
    constant,
    effect,
    hidden,
    instruction,
    intrinsic,
    multiply_add,
    unify,
    vector,
    where,
)

ROWS, ROW_BYTES, _REGISTERS = 16, 64, 8
# The bfloat16 in a row and in a tile.
SIDE, TILE = ROW_BYTES // 2, ROWS * ROW_BYTES // 2
_LEFT, _RIGHT = 4, 6
_TO_FLOOR, _AS_USUAL = 9, "i32 4"
# Fitted for the least greatest relative error from 0 to 1.
_POWER_OF_TWO = (0.077068, 0.227644, 0.695117, 1.0)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_CONFIGURATION = np.dtype(
    [("palette", np.uint8), ("reserved", np.uint8, 15), ("row_bytes", np.uint16, 16), ("rows", np.uint8, 16)]
)


def is_permitted() -> bool:
    """Asks Linux, on x86-64, to keep the tiles of this process's threads. Until it agrees, using one is a fault."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*words) == 0


@contextlib.contextmanager
def tiles() -> Iterator[None]:
    """Sets up the registers, and then frees them, since XLA's kernels use them too."""
    configuration = np.zeros(1, _CONFIGURATION)
    configuration["palette"] = 1
    configuration["rows"][0, :_REGISTERS], configuration["row_bytes"][0, :_REGISTERS] = ROWS, ROW_BYTES
    effect("x86.ldtilecfg", spilled(vector(configuration.view(np.int32).tolist(), np.int32)))
    yield
    effect("x86.tilerelease")


class Square:
    """Float32 sums of `SIDE` columns and `halves` times `ROWS` rows, in the first registers. There is one at a time."""

    def __init__(self, halves: int = 2) -> None:
        self._places = list(np.ndindex(halves, 2))

    def clear(self) -> None:
        for tile, _ in enumerate(self._places):
            effect("x86.tilezero", f"i8 {tile}")

    def load(self, source: Pointer, stride: Operand) -> None:
        """Rows lie `stride` elements apart."""
        self._move("tileloadd64", source, stride)

    def store(self, target: Pointer, stride: Operand) -> None:
        self._move("tilestored64", target, stride)

    def add_products(self, left: Pointer | None, right: Pointer | None, *, left_once: bool = False) -> None:
        """Each side is two tiles of bfloat16, or None for the same as before.

        A word of `right` holds two neighbouring rows of its column. What is read once does not push the rest out of the
        nearest cache.
        """
        for tile, (half, side) in enumerate(self._places):
            if left is not None and not side:
                _move_tile("tileloaddt164" if left_once else "tileloadd64", _LEFT + half, left + half * TILE, SIDE)
            if right is not None and not half:
                _move_tile("tileloadd64", _RIGHT + side, right + side * TILE, SIDE)
            effect("x86.tdpbf16ps", *(f"i8 {each}" for each in (tile, _LEFT + half, _RIGHT + side)))

    def _move(self, operation: str, start: Pointer, stride: Operand) -> None:
        for tile, (half, side) in enumerate(self._places):
            _move_tile(operation, tile, start + stride * (half * ROWS) + side * ROWS, stride)


def rough_exp(x: Value) -> Value:
    """For `x` up to 0, with a relative error below 1e-4."""
    power, every_lane = x * (1 / math.log(2)), "i16 -1"
    fraction = intrinsic("x86.avx512.mask.reduce.ps.512", x, power, f"i32 {_TO_FLOOR}", x, every_lane, _AS_USUAL)
    series = constant(_POWER_OF_TWO[0], np.float32)
    for coefficient in _POWER_OF_TWO[1:]:
        series = multiply_add(series, fraction, coefficient)
    return intrinsic("x86.avx512.mask.scalef.ps.512", x, series, power, x, every_lane, _AS_USUAL)


def upper_halves(first: Value, second: Value) -> Value:
    """Pairs of bfloat16, cut off from the floats in each lane."""
    return move_bytes(second, first, {0: 2, 1: 3}).view(np.uint16)


def to_bfloat16(values: Value) -> Value:
    """The bits of the nearest to each of 32 floats."""
    low, high = values.split(2)
    rounded = f"call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512({high}, {low})"
    return instruction(f"bitcast <32 x bfloat> {instruction(rounded, np.uint16, 32).name} to <32 x i16>", np.uint16, 32)


def move_bytes(target: Value, source: Value, places: Mapping[int, int]) -> Value:
    """In each word of `target`, replaces the bytes that are keys of `places` with those of `source` that it gives."""
    order = vector([at % 16 // 4 * 4 + places.get(at % 4, 0) for at in range(ROW_BYTES)], np.uint8)
    mask = constant(sum(1 << at for at in range(ROW_BYTES) if at % 4 in places), np.uint64)
    # LLVM turns a masked shuffle into two or three instructions if it knows the constants.
    chosen = instruction(f"bitcast {hidden(mask, 'r')} to <{ROW_BYTES} x i1>", np.bool_, ROW_BYTES)
    moved = intrinsic("x86.avx512.pshuf.b.512", order, source.view(np.uint8), hidden(order, "v"))
    return where(chosen, moved, target.view(np.uint8)).view(target.dtype)


def _move_tile(operation: str, tile: int, start: Pointer, stride: Operand) -> None:
    effect(f"x86.{operation}", f"i8 {tile}", start, unify(stride)[0] * start.dtype.itemsize)
