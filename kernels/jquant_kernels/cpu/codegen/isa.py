"""The instruction sets: the few operations that LLVM cannot derive from plain vector arithmetic.

Kernels always work on vectors of `LANES` 32-bit lanes, which narrower processors hold in two or four registers.
"""

import dataclasses
import functools
import itertools
import os
import platform
from collections.abc import Callable, Sequence
from typing import ClassVar

import llvmlite.binding as llvm
import numpy as np

from jquant_kernels.cpu.codegen import amx
from jquant_kernels.cpu.codegen.pointers import Pointer
from jquant_kernels.cpu.codegen.values import Value, concatenate, constant, hidden, intrinsic, where
from jquant_kernels.errors import JQuantError

LANES = 16

type Grid = list[list[Value]]
# For each step of a dot product, one word of four bytes for each column (weights) or row (inputs).
type Steps = Callable[[int], Sequence[Value]]


@dataclasses.dataclass(frozen=True)
class Portable:
    """Plain vectors, for any processor.

    Attributes:
        triple: LLVM's name for the architecture and operating system.
        features: what the processor must have, in LLVM's words.
        pieces: how many registers hold one vector.
        tile: the most rows and vectors of sums that a quantized matmul keeps at once.
        bulk_rows: the rows of that tile when there are many: few enough that no sum leaves its register.
        streams: how many parts of a matrix a thread should read side by side, if it only waits for memory.
        float_tile: the same as `tile`, for sums of floats. A tiled float matmul takes only its width.
        signed_weights: whether `dot_products` reads weight bytes as signed.
        wants_runs: whether `dot_products` takes a `run`, which saves it much work.
        stores_totals: whether the integer sums of a tile leave no registers for its float totals.
        converts_halves: whether the processor widens float16.
        multiplies_pairs: whether it has `multiply_add_pairs`, and so `pair_products`.
    """

    triple: str = dataclasses.field(default_factory=llvm.get_process_triple)

    architectures: ClassVar[tuple[str, ...]] = ("x86_64", "aarch64")
    features: ClassVar[tuple[str, ...]] = ()
    pieces: ClassVar[int] = 4
    tile: ClassVar[tuple[int, int]] = (2, 1)
    bulk_rows: ClassVar[int] = 2
    streams: ClassVar[int] = 1
    float_tile: ClassVar[tuple[int, int]] = (4, 1)
    signed_weights: ClassVar[bool] = False
    wants_runs: ClassVar[bool] = False
    stores_totals: ClassVar[bool] = False
    converts_halves: ClassVar[bool] = False
    multiplies_pairs: ClassVar[bool] = False

    def __str__(self) -> str:
        return type(self).__name__.lower()

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    def dot_products(
        self, steps: int, weights: Steps, inputs: Steps, starts: Sequence[Value], bits: int, run: int | None = None
    ) -> Grid:
        """Exact int32 `[row][column]`: `starts[row]` plus, in each lane, the weight bytes times the signed input bytes.

        Each half of a lane sums its two products in 16 bits over a run of steps. That follows from `bits`, and whole
        bytes are cut into two digits. A caller that keeps whole bytes' sums in range can name the `run` instead. Its
        inputs then go on with a word for each run: the int16 multipliers of the two halves.
        """
        shifts = (0, 4) if run is None and bits == 8 else (0,)
        products = functools.partial(self._run_products, steps, inputs, starts, shifts, bits, run)
        return self._in_registers(products, weights, 2 if self.wants_runs and len(shifts) == 1 else 1)

    def pair_products(self, steps: int, weights: Steps, inputs: Steps, starts: Sequence[Value]) -> Grid:
        """`dot_products` with int16 inputs, two words to a step: those for the even bytes, then for the odd ones."""

        def products(own: Steps) -> Grid:
            sums: Grid = []
            for step, half in np.ndindex(steps, 2):
                columns = [(words.view(np.uint16) >> 8 * half & 0xFF).view(np.int32) for words in own(step)]
                sums = sums or [[start.splat(column.lanes) for column in columns] for start in starts]
                for row, word in zip(sums, inputs(2 * step + half), strict=True):
                    row[:] = (self.multiply_add_pairs(word, *each) for each in zip(columns, row, strict=True))
            return sums

        return self._in_registers(products, weights, self.pieces)

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        """Entries of a table of 16 bytes, for byte indices."""
        return table.gather(indices)

    def lookup_floats(self, table: Pointer, indices: Value) -> Value:
        """Entries of a table of 16 floats, for 32-bit indices."""
        return table.gather(indices)

    def multiply_add_pairs(self, word: Value, words: Value, sums: Value) -> Value:
        """Adds to each lane the two products of its int16 halves and those of `word`."""
        raise NotImplementedError

    def _in_registers(self, products: Callable[[Steps], Grid], weights: Steps, at_once: int) -> Grid:
        """Gives `products` the weights as single registers, `at_once` of each vector's, or the sums would not fit."""

        def own(first: int, step: int) -> list[Value]:
            return [piece for words in weights(step) for piece in words.split(self.pieces)[first : first + at_once]]

        turns = [products(functools.partial(own, first)) for first in range(0, self.pieces, at_once)]
        return [
            [
                concatenate([piece for turn in row for piece in turn[column : column + at_once]])
                for column in range(0, len(row[0]), at_once)
            ]
            for row in zip(*turns, strict=True)
        ]

    def _run_products(
        self,
        steps: int,
        inputs: Steps,
        starts: Sequence[Value],
        shifts: Sequence[int],
        bits: int,
        run: int | None,
        weights: Steps,
    ) -> Grid:
        rows, length = len(starts), run or min(steps, 128 >> bits // len(shifts))
        keep = self._in_order if rows > 1 else lambda value: value
        width, together = len(weights(0)), min(length, 2)
        sums: dict[tuple[int, int, int], Value] = {}
        totals = [[start] * width for start in starts]
        for first in range(0, steps, together):
            digits = {
                (step, column, shift): words >> shift & 0x0F0F0F0F if len(shifts) > 1 else words
                for step in range(first, first + together)
                for column, words in enumerate(weights(step))
                for shift in shifts
            }
            for row in range(rows):
                for (step, column, shift), digit in digits.items():
                    pairs = self._multiply_bytes(digit, inputs(step)[row].splat(digit.lanes))
                    sums[row, column, shift] = sums[row, column, shift] + pairs if step % length else pairs
                # Read once for all columns: LLVM would read it again after each `keep`.
                word = inputs(steps + first // run)[row] if run and (first + together) % length == 0 else None
                for column, shift in itertools.product(range(width), shifts):
                    total, halves = totals[row][column], sums[row, column, shift]
                    if (first + together) % length:
                        sums[row, column, shift] = keep(halves)
                    elif word is None:
                        totals[row][column] = keep(total + self._add_pairs(halves, shift))
                    else:
                        totals[row][column] = keep(
                            self.multiply_add_pairs(word, halves, total.splat(halves.lanes // 2))
                        )
        return totals

    def _multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        """Int16 sums of two neighbouring products."""
        left, right = unsigned.view(np.int16), signed.view(np.int16)
        return (left & 0xFF) * (right << 8 >> 8) + (left >> 8) * (right >> 8)

    def _add_pairs(self, halves: Value, shift: int) -> Value:
        words = halves.view(np.int32)
        return (words << 16 >> 16) + (words >> 16) << shift

    def _in_order(self, value: Value) -> Value:
        return value

    def _by_register(self, operation: Callable[..., Value], *operands: Value) -> Value:
        count = self.pieces * operands[0].nbytes // (4 * LANES)
        pieces = zip(*(operand.split(count) for operand in operands), strict=True)
        return concatenate([operation(*piece) for piece in pieces])

    def _native(self, name: str, like: Value, *operands: Value) -> Value:
        """Applies an intrinsic to each register of the operands."""
        return self._by_register(functools.partial(intrinsic, name), like, *operands)


class _ByteDots(Portable):
    """Has an instruction that adds four byte products to each 32-bit lane."""

    streams = 1
    wants_runs = stores_totals = False
    dot_instruction: ClassVar[str]

    def dot_products(
        self, steps: int, weights: Steps, inputs: Steps, starts: Sequence[Value], bits: int, run: int | None = None
    ) -> Grid:
        sums: Grid = []
        for step in range(steps):
            columns = [words.view(np.uint8) for words in weights(step)]
            sums = sums or [[start.splat(LANES)] * len(columns) for start in starts]
            for row, word in zip(sums, inputs(step), strict=True):
                spread = word.splat(LANES).view(np.int8)
                for at, column in enumerate(columns):
                    row[at] = self._native(self.dot_instruction, row[at], row[at], column, spread)
        return sums


class Avx2(Portable):
    architectures = ("x86_64",)
    features: ClassVar[tuple[str, ...]] = ("avx2", "fma", "f16c")
    pieces = 2
    tile = (8, 1)
    bulk_rows = 6
    streams = 3
    wants_runs = stores_totals = True
    converts_halves = True
    multiplies_pairs = True

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        return self._native("x86.avx2.pshuf.b", indices, concatenate([table.load(16)] * 4), indices)

    def lookup_floats(self, table: Pointer, indices: Value) -> Value:
        halves = [concatenate([(table + start).load(8)] * 2) for start in (0, 8)]
        low, high = (self._native("x86.avx2.permps", half, half, indices) for half in halves)
        return where(indices > 7, high, low)

    def multiply_add_pairs(self, word: Value, words: Value, sums: Value) -> Value:
        spread = word.splat(sums.lanes).view(np.int16)
        return self._by_register(self._multiply_add_pairs, sums, words.view(np.int16), spread)

    def _multiply_add_pairs(self, sums: Value, left: Value, right: Value) -> Value:
        return self._in_order(sums + intrinsic("x86.avx2.pmadd.wd", sums, left, right))

    def _multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        return intrinsic(
            "x86.avx2.pmadd.ub.sw", constant(0, np.int16, LANES), unsigned.view(np.uint8), signed.view(np.int8)
        )

    def _add_pairs(self, halves: Value, shift: int) -> Value:
        factors = constant(1 << shift, np.int16, LANES)
        return intrinsic("x86.avx2.pmadd.wd", constant(0, np.int32, LANES // 2), halves, factors)

    def _in_order(self, value: Value) -> Value:
        """LLVM would regroup the sums, and then spill them."""
        return hidden(value, "x", in_order=True)


class _Vnni(_ByteDots, Avx2):
    pair_instruction: ClassVar[str]

    def _multiply_add_pairs(self, sums: Value, left: Value, right: Value) -> Value:
        return intrinsic(self.pair_instruction, sums, sums, left, right)


class AvxVnni(_Vnni):
    features = (*Avx2.features, "avxvnni")
    tile = (4, 1)
    bulk_rows = 4
    dot_instruction = "x86.avx512.vpdpbusd.256"
    pair_instruction = "x86.avx512.vpdpwssd.256"


class Avx512Vnni(_Vnni):
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    pieces = 1
    tile = (8, 2)
    bulk_rows = 6
    float_tile = (4, 4)
    dot_instruction = "x86.avx512.vpdpbusd.512"
    pair_instruction = "x86.avx512.vpdpwssd.512"

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        return intrinsic("x86.avx512.pshuf.b.512", indices, concatenate([table.load(16)] * 4), indices)

    def lookup_floats(self, table: Pointer, indices: Value) -> Value:
        entries = table.load(16)
        return intrinsic("x86.avx512.permvar.sf.512", entries, entries, indices)


class Amx(Avx512Vnni):
    """Many rows are multiplied in tiles."""

    features = (*Avx512Vnni.features, "avx512bf16", "amx-tile", "amx-bf16")


class Neon(Portable):
    architectures = ("aarch64",)
    tile = (4, 1)
    bulk_rows = 4
    converts_halves = True

    def lookup_bytes(self, table: Pointer, indices: Value) -> Value:
        return self._native("aarch64.neon.tbl1", indices, concatenate([table.load(16)] * 4), indices)

    def lookup_floats(self, table: Pointer, indices: Value) -> Value:
        quarters = table.view(np.uint8).load(64).split(4)
        places = (indices * 0x04040404 + 0x03020100).view(np.uint8)
        return self._by_register(lambda at: intrinsic("aarch64.neon.tbl4", at, *quarters, at), places).view(np.float32)


class NeonDot(_ByteDots, Neon):
    features = ("dotprod",)
    signed_weights = True
    dot_instruction = "aarch64.neon.sdot"


INSTRUCTION_SETS = (Amx, Avx512Vnni, AvxVnni, Avx2, NeonDot, Neon, Portable)
InstructionSet = Portable


@functools.cache
def host_instruction_sets() -> tuple[InstructionSet, ...]:
    """Those that this processor runs, the fastest first, from the one that `JQUANT_ISA` names on."""
    if os.name != "posix" or Portable().architecture not in Portable.architectures:
        raise JQuantError("The CPU kernels run on x86-64 and Arm under Linux and macOS; use backend='reference'.")
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        # LLVM lists few features there, and every such processor has these.
        present = set(NeonDot.features)
    else:
        present = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    candidates = (kind() for kind in INSTRUCTION_SETS)
    found = [isa for isa in candidates if isa.architecture in isa.architectures and present >= set(isa.features)]
    names = [str(isa) for isa in found]
    if (first := os.environ.get("JQUANT_ISA") or names[0]) not in names:
        raise JQuantError(f"JQUANT_ISA is {first!r}, but this processor has only {', '.join(names)}.")
    return tuple(isa for isa in found[names.index(first) :] if not isinstance(isa, Amx) or amx.is_permitted())
