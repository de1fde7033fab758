"""Cuts the rows of a product into bands, which share each load of a weight, and those into chunks for the cache."""

import jax
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame
from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable
from jquant_kernels.cpu.codegen.values import Value, ceil_div, constant, minimum, where
from jquant_kernels.cpu.rowwise import each_row


class NeededRows:
    """The `count` rows that the operand `needed` marks. The others become zeros in `out` `[rows, outputs]`."""

    def __init__(self, frame: Frame, rows: Value, out: Pointer, outputs: Value) -> None:
        needed = frame.operand("needed", np.bool, rows)[0].view(np.uint8)
        # The needed rows from the front, and the others from the back.
        self.numbers = numbers = frame.result("numbers", np.int32, rows)[0]
        frame.require(rows < 1 << 31, "there are too many rows")
        found = Variable(0)
        for row in loop(0, rows):
            is_needed = ~(needed + row).load().equals(0)
            (numbers + where(is_needed, found.value, rows - 1 - (row - found.value))).store(row.astype(np.int32))
            found.value += where(is_needed, 1, 0)
        self.count = count = found.value

        @each_row(frame, rows - count, outputs)
        def clear(index: Value) -> None:
            (out + self.number(count + index) * outputs).clear(outputs)

    def number(self, index: Value) -> Value:
        return (self.numbers + index).load().astype(np.int64)

    @staticmethod
    def scratch(needed: jax.Array | None) -> list[jax.ShapeDtypeStruct]:
        return [] if needed is None else [jax.ShapeDtypeStruct(needed.shape, np.int32)]


class Bands:
    """All rows, or only the `needed` ones, `height` at a time.

    Attributes:
        count: how many bands there are.
        room: how many there could be, from the shapes alone.
        chunks: how many runs of at most `longest_chunk` bands they make.
    """

    def __init__(self, rows: Value, height: int, longest_chunk: Value, needed: NeededRows | None = None) -> None:
        self.rows, self.height, self._needed = rows if needed is None else needed.count, height, needed
        self.count, self.room = ceil_div(self.rows, height), ceil_div(rows, height)
        self.chunks = ceil_div(self.count, longest_chunk)

    def size(self, band: Value) -> Value:
        return minimum(self.height, self.rows - band * self.height)

    def row(self, band: Value, at: Value | int) -> Value:
        """A band is filled up with repeats of its last row."""
        index = minimum(band * self.height + at, self.rows - 1)
        return index if self._needed is None else self._needed.number(index)

    def chunk(self, index: Value) -> tuple[Value, Value, Value]:
        """Its expert, its first band and its end."""
        length = ceil_div(self.count, self.chunks)
        return constant(0), index * length, minimum((index + 1) * length, self.count)


class ExpertBands(Bands):
    """Sorts the numbers of the rows by their experts. A row whose expert is negative is in no band."""

    def __init__(self, frame: Frame, rows: Value, height: int, longest_chunk: Value, experts: Value) -> None:
        self.height, self.room = height, (rows + minimum(experts, rows) * (height - 1)) // height
        chosen, record = frame.operand("experts", np.int32, rows)[0], _record(height)
        self._records = frame.result("bands", np.uint8, self.room + 1, record.itemsize)[0].view(record)
        # First each expert's number of rows, and then the place of its next one.
        places = frame.result("places", np.uint8, experts, 8)[0].view(np.int64)
        places.clear(experts)
        for row in loop(0, rows):
            expert = (chosen + row).load().astype(np.int64)
            frame.require(expert < experts, "no such expert")
            with when(expert >= 0):
                (places + expert).store((places + expert).load() + 1)
        bands, chunks = Variable(0), Variable(0)
        for expert in loop(0, experts):
            own = (places + expert).load()
            (places + expert).store(bands.value * height)
            for first in loop(0, own, height):
                (self._records + bands.value)["expert"].store(expert)
                (self._records + bands.value)["size"].store(minimum(height, own - first))
                with when((first // height % longest_chunk).equals(0)):
                    (self._records + chunks.value)["chunk_start"].store(bands.value)
                    chunks.value += 1
                bands.value += 1
        self.count, self.chunks = bands.value, chunks.value
        (self._records + self.chunks)["chunk_start"].store(self.count)
        for row in loop(0, rows):
            expert = (chosen + row).load().astype(np.int64)
            with when(expert >= 0):
                place = (places + expert).load()
                ((self._records + place // height)["rows"] + place % height).store(row)
                (places + expert).store(place + 1)

    @staticmethod
    def most(rows: int, height: int, experts: int) -> int:
        return (rows + min(experts, rows) * (height - 1)) // height

    @classmethod
    def scratch(cls, rows: int, height: int, experts: int) -> list[jax.ShapeDtypeStruct]:
        shapes = (cls.most(rows, height, experts) + 1, _record(height).itemsize), (experts, 8)
        return [jax.ShapeDtypeStruct(shape, np.uint8) for shape in shapes]

    def size(self, band: Value) -> Value:
        return (self._records + band)["size"].load()

    def row(self, band: Value, at: Value | int) -> Value:
        return ((self._records + band)["rows"] + minimum(at, self.size(band) - 1)).load()

    def chunk(self, index: Value) -> tuple[Value, Value, Value]:
        first, end = ((self._records + (index + step))["chunk_start"].load() for step in (0, 1))
        return (self._records + first)["expert"].load(), first, end


def _record(height: int) -> np.dtype:
    """A band. `chunk_start` is the first band of the chunk that has this record's number."""
    return np.dtype(
        [("expert", np.int64), ("size", np.int64), ("rows", np.int64, (height,)), ("chunk_start", np.int64)]
    )
