"""bitsandbytes' 4-bit tables, NF4 and FP4."""

import json
import math
from typing import Literal

import numpy as np

from jquant.checkpoints.formats.base import Format, Settings, Size, Stored
from jquant.checkpoints.formats.packing import as_bytes, ceiling
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import pack_bits, unpack_bits

_STATE = "weight.quant_state.bitsandbytes__"


class _State(Settings, frozen=True):
    shape: tuple[Size, Size]
    blocksize: Size
    nested_blocksize: Size | None = None
    nested_offset: float | None = None


class BitsAndBytes(Format, frozen=True):
    suffixes = (
        *(f"{_STATE}{kind}" for kind in ("nf4", "fp4")),
        *(f"weight.{nested}{name}" for nested in ("", "nested_") for name in ("absmax", "quant_map")),
    )

    load_in_8bit: Literal[False] = False
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = "fp4"

    def decode(self, layer: Stored) -> QArray:
        try:
            content = json.loads(layer.read(_STATE + self.bnb_4bit_quant_type, "uint8").tobytes())
        except (ValueError, RecursionError):
            layer.contradicts("its quant_state is not JSON")
        state = _State.parse(content, f"The quant_state of {layer.name}")
        rows, columns = state.shape
        # The bytes may be stored under any dtype.
        packed = as_bytes(layer.read("weight").ravel())
        if len(packed) != ceiling(rows * columns, 2):
            layer.contradicts(f"its weight has {len(packed)} bytes, which is not {state.shape} codes of 4 bits")
        packed = packed << 4 | packed >> 4
        if columns % 2:
            packed = pack_bits(unpack_bits(packed, 4, rows * columns).reshape(rows, columns), 4)
        # Blocks run on from one row to the next, so they are cut into groups that do not.
        size = math.gcd(columns, state.blocksize)
        scale = _block_scales(layer, state)[np.arange(0, rows * columns, size) // state.blocksize].reshape(rows, -1)
        table = layer.read("weight.quant_map", "float", (16,)).astype(np.float32)
        format = QFormat(bits=4, kind="table", group_size=size)
        return layer.matrix(packed.reshape(rows, -1), columns, scale, format, table=table)


def _block_scales(layer: Stored, state: _State) -> np.ndarray:
    count = ceiling(math.prod(state.shape), state.blocksize)
    if state.nested_blocksize is None:
        return layer.read("weight.absmax", "float", (count,))
    if state.nested_offset is None:
        layer.contradicts("its quant_state has no nested_offset")
    levels = layer.read("weight.nested_quant_map", "float32", (256,))[layer.read("weight.absmax", "uint8", (count,))]
    scale = layer.read("weight.nested_absmax", "float32", (ceiling(count, state.nested_blocksize),))
    return levels * scale[np.arange(count) // state.nested_blocksize] + np.float32(state.nested_offset)
