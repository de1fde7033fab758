"""The packed layout: codes in the order in which tensor cores take them.

A slab is 64 rows and a chunk is 64 columns of a slab. Thread `32 * warp + 4 * line + quarter` of a warpgroup feeds rows
`16 * warp + line` and the row 8 below, and in every 8 columns the pair from `2 * quarter` on. A 32-bit word holds
consecutive pairs of one row. A thread's words alternate between its two rows, and lie four together for one load.

- `codes`: uint32 `[..., slabs, words]`
- `scale`, `zero`: `[..., slabs, groups * 64]`, with a thread's two rows side by side. Zero points are float16. One
  scale per row with no zero is applied to the sums, and keeps the order of the rows.
- `table`: see `tables`
"""

import dataclasses
import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jquant_kernels.backend import Declined
from jquant_kernels.bits import AnyArray, pack_bits, pad_to_multiple, unpack_bits
from jquant_kernels.gpu import tables
from jquant_kernels.gpu.target import THREADS
from jquant_kernels.qarray import PORTABLE, BackendName, QArray, QFormat

SLAB = 64
CHUNK = 64
# `cp.async` moves the scales of this many groups at a time, so a slab ends in spare ones.
GROUPS_PER_COPY = 4
_LONGEST_PERIOD = 320
_SCALE_DTYPES = ("float16", "bfloat16", "float32")


@dataclasses.dataclass(frozen=True)
class GpuLayout:
    backend: BackendName = "gpu"


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Where the codes and scales of a matrix with `columns` inputs lie. Indices may be ints or arrays."""

    format: QFormat
    columns: int

    @classmethod
    def of(cls, weight: QArray) -> "Geometry":
        return cls(weight.format, weight.shape[-1])

    @property
    def bits(self) -> int:
        """The width of a stored code, which is also the number of words that a thread holds of a chunk."""
        return 1 << (self.format.bits - 1).bit_length()

    @property
    def pairs_per_word(self) -> int:
        return 16 // self.bits

    @property
    def words_per_load(self) -> int:
        return min(self.bits, 4)

    @property
    def flip(self) -> int:
        """XORed into each code, so that int8 is stored as the signed bytes that tensor cores multiply."""
        return 0x80 if (self.format.kind, self.format.bits) == ("int", 8) else 0

    @property
    def group_size(self) -> int | None:
        size = self.format.group_size
        return size if size and size < self.columns else None

    @property
    def scales_sums(self) -> bool:
        return self.group_size is None and not self.format.zero

    @property
    def period(self) -> int:
        """The shortest step along K: whole chunks, and whole groups unless those are long runs of whole chunks."""
        period = math.lcm(CHUNK, self.group_size or CHUNK)
        return CHUNK if period == self.group_size and period > 128 else period

    @property
    def padded_columns(self) -> int:
        """Longer steps are faster, so the columns are padded for them where that costs at most 1 in 32."""
        steps = (math.lcm(self.period, 256), math.lcm(self.period, 128), self.period)
        widths = [pl.cdiv(self.columns, step) * step for step in steps]
        return next((width for width in widths if width - self.columns <= self.columns // 32), widths[-1])

    @property
    def stored_groups(self) -> int:
        groups = pl.cdiv(self.padded_columns, self.group_size or self.padded_columns)
        return groups if self.scales_sums else groups + GROUPS_PER_COPY - 1

    def words(self, columns: int) -> int:
        """The words that hold this many columns of a slab."""
        return SLAB * columns * self.bits // 32

    def shift(self, pair: AnyArray, side: AnyArray) -> AnyArray:
        """The lowest bit of a pair's left (0) or right (1) code.

        One mask takes a pair from the two halves of a word, but `prmt` looks up neighbouring codes.
        """
        return pair * 8 + side * 4 if self.format.kind == "table" else pair * self.bits + side * 16

    def locate_code(self, row: AnyArray, column: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The word in its slab and the shift of the code at `row` and `column`, both unsigned."""
        thread = (row >> 4 & 3) * 32 + (row & 7) * 4 + (column >> 1 & 3)
        pair = column >> 3
        word = (pair >> _log2(self.pairs_per_word)) * 2 + (row >> 3 & 1)
        within = word & self.words_per_load - 1
        place = (word - within) * THREADS + thread * self.words_per_load + within
        return place, self.shift(pair & self.pairs_per_word - 1, column & 1)

    def locate_scale(self, row: AnyArray, group: AnyArray) -> AnyArray:
        place = row & SLAB - 1 if self.scales_sums else (row & 48) + (row & 7) * 2 + (row >> 3 & 1)
        return group * SLAB + place

    def extract(self, words: AnyArray, shift: AnyArray) -> AnyArray:
        return (words >> shift & (1 << self.bits) - 1) ^ self.flip


def pack(weight: QArray) -> QArray:
    format, geometry = weight.format, Geometry.of(weight)
    if format.bits > 8 or format.group_axis == "output":
        raise Declined(f"the GPU kernels take codes of up to 8 bits in groups along the input, not {format}")
    if (geometry.group_size or 16) % 16 or geometry.period > _LONGEST_PERIOD:
        raise Declined(f"groups of {format.group_size} do not line up with tensor-core steps")
    for leaf in (weight.scale, weight.zero if format.zero == "shift" else None):
        if leaf is not None and leaf.dtype.name not in _SCALE_DTYPES:
            raise Declined(f"the GPU kernels take no {leaf.dtype} scales")
    zero = weight.zero
    if zero is not None:
        zero = _pack_groups(zero.astype(np.float16) if format.zero == "point" else zero, geometry)
    return dataclasses.replace(
        weight,
        codes=_pack_codes(unpack_bits(weight.codes, format.bits, geometry.columns), geometry),
        scale=_pack_groups(weight.scale, geometry),
        zero=zero,
        table=None if weight.table is None else tables.pack(weight.table),
        layout=GpuLayout(),
    )


def unpack(weight: QArray, rows: jax.Array | None) -> QArray:
    format, geometry = weight.format, Geometry.of(weight)
    count, groups = weight.shape[-2], format.scale_shape(weight.shape)[-1]
    if rows is None:
        shape, codes = weight.shape, _unpack_codes(weight.codes, geometry)[..., :count, : geometry.columns]
        scale, zero = jax.tree.map(
            lambda leaf: _unpack_groups(leaf, geometry)[..., :count, :groups], (weight.scale, weight.zero)
        )
    else:
        shape, row = (len(rows), geometry.columns), jnp.asarray(rows, jnp.uint32)[:, None]
        word, shift = geometry.locate_code(row, jnp.arange(geometry.columns, dtype=jnp.uint32))
        codes = geometry.extract(jnp.asarray(weight.codes)[row // SLAB, word], shift).astype(np.uint8)
        place = geometry.locate_scale(row, jnp.arange(groups, dtype=jnp.uint32))
        scale, zero = jax.tree.map(lambda leaf: jnp.asarray(leaf)[row // SLAB, place], (weight.scale, weight.zero))
    return dataclasses.replace(
        weight,
        codes=pack_bits(codes, format.bits),
        scale=scale,
        zero=zero.astype(np.uint8) if format.zero == "point" else zero,
        table=None if weight.table is None else tables.unpack(weight.table),
        shape=shape,
        layout=PORTABLE,
    )


def _pack_codes(codes: AnyArray, geometry: Geometry) -> AnyArray:
    stack, pairs, runs = codes.shape[:-2], geometry.pairs_per_word, geometry.words_per_load // 2
    codes = pad_to_multiple(pad_to_multiple(codes, geometry.padded_columns), SLAB, axis=-2)
    codes = codes.reshape(-1, pairs, 4, 2) ^ np.uint8(geometry.flip)
    fields = (
        codes[:, pair, :, side].astype(np.uint32) << geometry.shift(pair, side) for pair, side in np.ndindex(pairs, 2)
    )
    # slab, warp, upper or lower row, line, load, run of columns, quarter
    words = functools.reduce(operator.or_, fields).reshape(
        -1, 4, 2, 8, geometry.padded_columns // (8 * pairs * runs), runs, 4
    )
    return words.transpose(0, 4, 1, 3, 6, 5, 2).reshape(*stack, -1, geometry.words(geometry.padded_columns))


def _unpack_codes(words: AnyArray, geometry: Geometry) -> AnyArray:
    stack, runs = words.shape[:-2], geometry.words_per_load // 2
    loads = words.shape[-1] // (THREADS * geometry.words_per_load)
    words = words.reshape(-1, loads, 4, 8, 4, runs, 2).transpose(0, 2, 6, 3, 1, 5, 4).reshape(-1, 1, 4, 1)
    shifts = geometry.shift(*np.indices((geometry.pairs_per_word, 2), np.uint32))[:, None]
    return geometry.extract(words, shifts).astype(np.uint8).reshape(*stack, -1, geometry.padded_columns)


def _pack_groups(leaf: AnyArray, geometry: Geometry) -> AnyArray:
    stack, groups = leaf.shape[:-2], geometry.stored_groups
    leaf = pad_to_multiple(pad_to_multiple(leaf, groups), SLAB, axis=-2)
    if not geometry.scales_sums:
        leaf = leaf.reshape(-1, 4, 2, 8, groups).transpose(0, 4, 1, 3, 2)
    return leaf.reshape(*stack, -1, groups * SLAB)


def _unpack_groups(leaf: AnyArray, geometry: Geometry) -> AnyArray:
    stack, groups = leaf.shape[:-2], geometry.stored_groups
    if not geometry.scales_sums:
        leaf = leaf.reshape(-1, groups, 4, 8, 2).transpose(0, 2, 4, 3, 1)
    return leaf.reshape(*stack, -1, groups)


def _log2(power: int) -> int:
    return power.bit_length() - 1
