"""Turns packed words into the left operand of a tensor core. Every matmul variant gets its weights here.

Bit operations drop each pair of codes into the two halves of a register, where they read as the 16-bit floats
`base + value * step`. One or two fused multiply-adds then give the weights. No conversion instruction is needed.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.gpu import ptx, tables
from jquant_kernels.gpu.layout import SLAB, Geometry
from jquant_kernels.gpu.ptx import Machine, Register
from jquant_kernels.gpu.registers import SCALAR, Held, filled, per_thread
from jquant_kernels.gpu.target import Ref, Target, load, plgpu
from jquant_kernels.gpu.tensor_cores import left_layout

# One value for each row of a slab, with a thread's two rows in one register.
ROW_PAIRS = plgpu.Layout.TILED(
    plgpu.Tiling(((SLAB,), (16,), (2,))), warp_dims=(-3,), lane_dims=(-2, plgpu.Replicated(4)), vector_dim=-1
)
# The largest factor that one multiplication can give a byte read as a bfloat16 subnormal.
BYTE_UNIT = 2.0**-6
_BOTH_HALVES = 0x10001
# Selectors that make pairs of 16-bit numbers from four low and four high bytes.
_WEAVES = (0x5140, 0x7362)


def weight_unit(dtype: np.dtype) -> float:
    """The factor that weights carry into the sums.

    Bfloat16 codes are read as subnormals, too small for one multiplication to lift. This unit leaves room for scales
    up to 2 ** 43, and for products down to 2 ** -78.
    """
    return 2.0**-48 if dtype == jnp.bfloat16 else 1.0


class Reader(Protocol):
    """Reads the pairs of one kind of code. Pair `i` of a word gives `base + (value + centre) * steps[i]`."""

    base: float
    centre: int
    steps: Sequence[float]
    planes: Sequence[Held]

    def pairs(self, machine: Machine, word: Register, planes: Sequence[Register]) -> list[Register]: ...


def _byte_float(dtype: np.dtype) -> tuple[int, float, float]:
    """The high byte under which a low byte `b` reads as `base + b * step`, then that base and step."""
    return (0, 0.0, 2.0**-133) if dtype == jnp.bfloat16 else (0x64, 1024.0, 1.0)


class Integers:
    planes: Sequence[Held] = ()

    def __init__(self, geometry: Geometry, dtype: np.dtype) -> None:
        high, self.base, step = _byte_float(dtype)
        self.centre = 1 << geometry.format.bits - 1
        self._offsets = range(0, 8, geometry.bits)
        self.steps: Sequence[float] = [step * 2**offset for offset in self._offsets] * 2
        self._mask, self._flip = ((1 << geometry.bits) - 1) * _BOTH_HALVES, (high << 8 | geometry.flip) * _BOTH_HALVES

    def pairs(self, machine: Machine, word: Register, planes: Sequence[Register]) -> list[Register]:
        return [
            machine(ptx.AND_XOR, source, self._mask << offset, self._flip)
            for source in (word, machine(ptx.SHIFT_RIGHT, word, 8))
            for offset in self._offsets
        ]


class Floats:
    """Exponent and mantissa move under those of the wider dtype, which leaves only the bias to correct."""

    base, centre = 0.0, 0
    planes: Sequence[Held] = ()

    def __init__(self, geometry: Geometry, dtype: np.dtype) -> None:
        narrow, wide = jnp.finfo(jnp.dtype(geometry.format.kind)), jnp.finfo(dtype)
        self.steps: Sequence[float] = [2.0 ** (wide.minexp - narrow.minexp)] * 2
        self._shift = int(wide.nexp - narrow.nexp)

    def pairs(self, machine: Machine, word: Register, planes: Sequence[Register]) -> list[Register]:
        def high_bytes(source: Register) -> Register:
            sign = machine(ptx.AND_XOR, source, 0x8000 * _BOTH_HALVES, 0)
            moved = machine(ptx.SHIFT_RIGHT, source, self._shift)
            return machine(ptx.AND_XOR, moved, (0x7F00 >> self._shift) * _BOTH_HALVES, sign)

        return [high_bytes(machine(ptx.SHIFT_LEFT, word, 8)), high_bytes(word)]


class Table:
    """Looks up the low and the high byte of four codes at a time; for whole numbers, the high byte is a constant."""

    def __init__(self, table: Ref, dtype: np.dtype, *, is_whole: bool) -> None:
        self._high, self.base, step = _byte_float(dtype) if is_whole else (0, 0.0, 1.0)
        self.centre = tables.WHOLE_CENTRE if is_whole else 0
        self.steps: Sequence[float] = [step] * 4
        start, count = (tables.WHOLE_PLANE, 1) if is_whole else (tables.FLOAT_PLANES[dtype.name], 2)
        self.planes: Sequence[Held] = [
            Held(table[start + word], SCALAR) for word in range(count * tables.WORDS_PER_PLANE)
        ]

    def pairs(self, machine: Machine, word: Register, planes: Sequence[Register]) -> list[Register]:
        # A selector reaches eight bytes, so both halves of a plane are read and the code's top bit chooses.
        selectors, moved = machine(ptx.AND_XOR, word, 0x77777777, 0), machine(ptx.SHIFT_LEFT, word, 4)

        def look_up(plane: Sequence[Register], codes: Register, top_bits: Register) -> Register:
            lower, upper = machine(ptx.PERMUTE, *plane[:2], codes), machine(ptx.PERMUTE, *plane[2:], codes)
            return machine(ptx.SELECT, lower, upper, top_bits)

        pairs = []
        for codes, signs in ((selectors, 0xD9C8), (machine(ptx.SHIFT_RIGHT, selectors, 16), 0xFBEA)):
            top_bits = machine(ptx.PERMUTE, moved, word, signs)
            low = look_up(planes[:4], codes, top_bits)
            high = look_up(planes[4:], codes, top_bits) if planes[4:] else self._high * 0x01010101
            pairs += [machine(ptx.PERMUTE, low, high, weave) for weave in _WEAVES]
        return pairs


@dataclasses.dataclass(frozen=True)
class Slab:
    """One step of one slab, in shared memory. `scale` is None where the sums are scaled instead."""

    words: Ref
    scale: Ref | None = None
    zero: Ref | None = None


def dequantize(target: Target, geometry: Geometry, reader: Reader, slab: Slab, dtype: np.dtype) -> jax.Array:
    """The weights `[64, columns]` times `weight_unit`. The columns are whole groups, or lie within one."""
    columns = slab.words.shape[0] // geometry.words(1)
    group_size = min(geometry.group_size or columns, columns)
    maps = _affine_maps(geometry, reader, slab, columns // group_size, dtype)

    def program(machine: Machine, registers: Any) -> list[Register]:
        words, planes, maps = registers
        planes = [word for (word,) in planes]
        weights = [None] * (columns // 4)
        for index, word in enumerate(words):
            run, row = divmod(index, 2)
            for place, pair in enumerate(reader.pairs(machine, word, planes)):
                octet = run * geometry.pairs_per_word + place
                for terms in maps[reader.steps[place]]:
                    spread = [machine(ptx.SPREAD[row], term[8 * octet // group_size]) for term in terms]
                    pair = machine(ptx.MULTIPLY_ADD[dtype.name], pair, *spread)
                weights[2 * octet + row] = pair
        return weights

    operands = (_load_words(geometry, slab), list(reader.planes), maps)
    result = jax.ShapeDtypeStruct((SLAB, columns), dtype)
    return per_thread(target, program, operands, result, left_layout(target, dtype))


def raw_bytes(target: Target, geometry: Geometry, slab: Slab, dtype: np.dtype) -> jax.Array:
    """The 8-bit codes `[64, columns]` as they lie, which is with their columns in the order of `to_byte_order`."""
    result = jax.ShapeDtypeStruct((SLAB, slab.words.shape[0] // geometry.words(1)), jnp.int8)
    codes = per_thread(target, lambda _, words: words, _load_words(geometry, slab), result, left_layout(target, dtype))
    return jax.lax.bitcast_convert_type(codes, dtype)


def to_byte_order(x: jax.Array) -> jax.Array:
    """Reorders each 16 columns of `x`: an 8-bit tensor core reads a word's two interleaved pairs as four neighbours."""
    return jnp.moveaxis(x.reshape(*x.shape[:-1], -1, 2, 8), -2, -1).reshape(x.shape)


def widen_bytes(target: Target, codes: Held, dtype: np.dtype) -> jax.Array:
    """Int8 `codes` times `BYTE_UNIT`, exactly, in the same layout."""
    high, base, step = _byte_float(dtype)
    terms = np.array([BYTE_UNIT / step, -(base / step + 128) * BYTE_UNIT]).astype(dtype).view(np.uint16)
    times, plus = (int(term) * _BOTH_HALVES for term in terms)

    def program(machine: Machine, words: list[Register]) -> list[Register]:
        unsigned = [machine(ptx.AND_XOR, word, 0xFFFFFFFF, 0x80808080) for word in words]
        pairs = [machine(ptx.PERMUTE, word, high * 0x01010101, weave) for word in unsigned for weave in _WEAVES]
        return [machine(ptx.MULTIPLY_ADD[dtype.name], pair, times, plus) for pair in pairs]

    return per_thread(target, program, codes, jax.ShapeDtypeStruct(codes.array.shape, dtype), codes.layout)


def _load_words(geometry: Geometry, slab: Slab) -> Held:
    layout = plgpu.Layout.WG_STRIDED(slab.words.shape, vec_size=geometry.words_per_load)
    return Held(load(slab.words, layout), layout)


def _affine_maps(
    geometry: Geometry, reader: Reader, slab: Slab, groups: int, dtype: np.dtype
) -> dict[float, list[tuple[Held, Held]]]:
    """For each step of `reader`, the multipliers and addends that in turn make its pairs into weights."""

    def read(ref: Ref) -> jax.Array:
        return load(ref.at[: groups * SLAB], ROW_PAIRS)

    def narrow(term: jax.Array | float) -> jax.Array:
        if isinstance(term, float):
            return filled((groups * SLAB,), term, dtype, ROW_PAIRS)
        return term if term.dtype == dtype else term.astype(jnp.float32).astype(dtype)

    def held(*maps: tuple[Any, Any]) -> list[tuple[Held, Held]]:
        return [(Held(narrow(times), ROW_PAIRS), Held(narrow(plus), ROW_PAIRS)) for times, plus in maps]

    unit: Any = weight_unit(dtype)
    centre: Any = float(reader.centre)
    scaling: list[tuple[Any, Any]] = []
    if slab.scale is not None:
        scale: Any = read(slab.scale)
        if dtype == jnp.bfloat16 and slab.zero is None:
            # Both terms are the scale times a power of two, so a single multiply-add still rounds only once.
            scale = narrow(scale)
            addend = scale * (-centre * unit) if centre else 0.0
            return {step: held((scale * (unit / step), addend)) for step in set(reader.steps)}
        shift: Any = 0.0
        if geometry.format.zero == "point":
            centre = narrow(read(slab.zero))
        elif geometry.format.zero == "shift":
            # Scaling centred codes keeps the rounding errors as small as the weights.
            shift = (scale.astype(jnp.float32) * centre - read(slab.zero).astype(jnp.float32)) * unit
        if dtype == jnp.float16 and scale.dtype != dtype:
            # A scale below float16's normal range hands a power of two to the codes.
            scale = scale.astype(jnp.float32)
            is_tiny = jnp.abs(scale) < 2.0**-14
            unit = narrow(jnp.where(is_tiny, 2.0**-10, filled(scale.shape, 1.0, jnp.float32, ROW_PAIRS)))
            scale = jnp.where(is_tiny, scale * 2.0**10, scale)
        scaling = [(scale, shift)]

    def centring(step: float) -> list[tuple[Any, Any]]:
        if isinstance(unit, float) and (unit, step, reader.base) == (1, 1, 0):
            return []
        return [(unit * (1 / step), (centre + reader.base / step) * (unit * -1.0))]

    return {step: held(*centring(step), *scaling) for step in set(reader.steps)}
