"""The bit and 16-bit float instructions as NVIDIA's PTX manual defines them, on one thread's Python integers.

This reads the text that the assembler gets, and shares nothing with the NumPy meanings that it checks.
"""

import math
import re
from fractions import Fraction

# The widths of the exponent and the mantissa.
_FLOATS = {"bf16x2": (8, 7), "f16x2": (5, 10)}


def execute(text, *operands):
    """The value of `$0` after the statements of `text`, given `$1` onwards."""
    registers = {f"${place}": value for place, value in enumerate(operands, 1)}
    for statement in text.strip("{ }").split(";"):
        opcode, _, rest = statement.strip().partition(" ")
        if opcode in ("", ".reg"):
            continue
        result, *names = re.findall(r"\{[^}]*\}|[^, ]+", rest)
        values = [_read(name, registers) for name in names]
        value = _apply(opcode, *values) & 0xFFFFFFFF
        if result.startswith("{"):
            registers |= dict(zip(re.findall(r"\w+", result), (value & 0xFFFF, value >> 16), strict=True))
        else:
            registers[result] = value
    return registers["$0"]


def _read(name, registers):
    if name.startswith("{"):
        low, high = re.findall(r"\w+", name)
        return registers[low] | registers[high] << 16
    return registers[name] if name in registers else int(name, 0)


def _apply(opcode, a, b=None, c=None, table=None):
    match opcode.split("."):
        case ["mov", "b32"]:
            return a
        case ["shl", "b32"]:
            return a << b
        case ["shr", "u32"]:
            return a >> b
        case ["lop3", "b32"]:
            return sum((table >> (4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1)) & 1) << i for i in range(32))
        case ["prmt", "b32"]:
            source = (b << 32 | a).to_bytes(8, "little")
            selectors = [c >> 4 * place & 15 for place in range(4)]
            return int.from_bytes([source[s] if s < 8 else 255 * (source[s - 8] > 127) for s in selectors], "little")
        case ["fma", "rn", kind]:
            halves = [[_number(word >> shift & 0xFFFF, *_FLOATS[kind]) for word in (a, b, c)] for shift in (0, 16)]
            low, high = (_nearest(x * y + z, *_FLOATS[kind]) for x, y, z in halves)
            return low | high << 16
    raise ValueError(f"Unknown instruction {opcode}.")


def _number(bits, exponent_bits, mantissa_bits):
    exponent, mantissa = divmod(bits & 0x7FFF, 1 << mantissa_bits)
    significand = Fraction(mantissa, 1 << mantissa_bits) + (exponent > 0)
    return (-1) ** (bits >> 15) * significand * Fraction(2) ** (max(exponent, 1) - (1 << exponent_bits - 1) + 1)


def _nearest(number, exponent_bits, mantissa_bits):
    lowest = 2 - (1 << exponent_bits - 1)
    exponent = max(math.frexp(number)[1] - 1, lowest) if number else lowest
    significand = round(abs(number) / Fraction(2) ** (exponent - mantissa_bits))
    return (number < 0) << 15 | ((exponent - lowest) << mantissa_bits) + significand
