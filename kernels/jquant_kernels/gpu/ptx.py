"""The few PTX instructions that unpack weights, each with its meaning in NumPy.

A program is a function that calls `machine(instruction, *operands)` on 32-bit registers and integers. `assemble` is
the machine that emits PTX, and `emulate` the one that computes, so both always run the same program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

type Register = Any
type Machine = Callable[..., Register]


@dataclasses.dataclass(frozen=True)
class Instruction:
    """In `text`, `$0` is the result and `$1` onwards are the operands. `meaning` takes and gives uint32 arrays."""

    text: str
    meaning: Callable[..., np.ndarray]


def assemble(instruction: Instruction, *operands: Register | int) -> Register:
    word = ir.IntegerType.get_signless(32)
    registers = [utils.c(each, word) if isinstance(each, int) else each for each in operands]
    return llvm.inline_asm(word, registers, instruction.text, "=r" + ",r" * len(registers), has_side_effects=False)


def emulate(instruction: Instruction, *operands: Register | int) -> Register:
    return instruction.meaning(*(np.asarray(operand, np.uint32) for operand in operands))


def _permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    def byte(place: int) -> np.ndarray:
        selector = selectors >> 4 * place
        chosen = np.where(selector & 4, high, low) >> 8 * (selector & 3) & 0xFF
        return np.where(selector & 8, (chosen >> 7) * 0xFF, chosen) << 8 * place

    return byte(0) | byte(1) | byte(2) | byte(3)


def _multiply_add(dtype: np.dtype, *operands: np.ndarray) -> np.ndarray:
    info = jnp.finfo(dtype)

    def widen(bits: np.ndarray) -> np.ndarray:
        # Subnormals are built from their bits, since XLA's threads may have the processor flush them to zero.
        subnormal = np.ldexp((bits & 0x7FFF) * np.where(bits & 0x8000, -1.0, 1.0), info.minexp - info.nmant)
        normal = bits.astype(np.uint16).view(dtype).astype(np.float64)
        return np.where(bits & 0x7FFF < 1 << info.nmant, subnormal, normal)

    def half(shift: int) -> np.ndarray:
        first, second, addend = (widen(operand >> shift & 0xFFFF) for operand in operands)
        return np.asarray(first * second + addend).astype(dtype).view(np.uint16).astype(np.uint32) << shift

    return half(0) | half(16)


SHIFT_LEFT = Instruction("shl.b32 $0, $1, $2;", np.left_shift)
SHIFT_RIGHT = Instruction("shr.u32 $0, $1, $2;", np.right_shift)
AND_XOR = Instruction("lop3.b32 $0, $1, $2, $3, 0x6a;", lambda value, mask, flip: value & mask ^ flip)
SELECT = Instruction("lop3.b32 $0, $1, $2, $3, 0xd8;", lambda clear, set_, mask: clear & ~mask | set_ & mask)
# Each of the low four nibbles of the selectors picks one of the eight bytes; its top bit asks for that byte's sign.
PERMUTE = Instruction("prmt.b32 $0, $1, $2, $3;", _permute)
# The low or the high half, twice. The assembler folds these into the operands of the next instruction.
SPREAD = (
    Instruction("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {l, l}; }", lambda x: (x & 0xFFFF) * 0x10001),
    Instruction("{ .reg .b16 l, h; mov.b32 {l, h}, $1; mov.b32 $0, {h, h}; }", lambda x: (x >> 16) * 0x10001),
)
MULTIPLY_ADD = {
    name: Instruction(f"fma.rn.{kind} $0, $1, $2, $3;", functools.partial(_multiply_add, jnp.dtype(name)))
    for name, kind in (("bfloat16", "bf16x2"), ("float16", "f16x2"))
}
