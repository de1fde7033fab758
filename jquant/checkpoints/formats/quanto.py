"""optimum-quanto, whose settings are the map in quanto_qmap.json."""

from typing import Literal

import numpy as np

from jquant.checkpoints.formats.base import Format, Settings, Stored
from jquant.checkpoints.formats.packing import ceiling, float8_matrix, offset_binary
from jquant.nn.rounding import Grid
from jquant.nn.weights import HostWeight, Part, from_parts
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import pack_bits

_ByteType = Literal["qint8", "qfloat8", "qfloat8_e4m3fn", "qfloat8_e4m3fnuz", "qfloat8_e5m2"]
_GRIDS: dict[_ByteType, Grid] = {
    "qint8": "int8",
    "qfloat8": "float8_e4m3fn",
    "qfloat8_e4m3fn": "float8_e4m3fn",
    "qfloat8_e4m3fnuz": "float8_e4m3fnuz",
    "qfloat8_e5m2": "float8_e5m2",
}


class _Entry(Settings, frozen=True):
    weights: Literal["none", "qint2", "qint4", _ByteType]
    activations: Literal["none", _ByteType]


class Quanto(Format, frozen=True):
    suffixes = ("weight._data", "weight._data._data", "weight._scale", "weight._shift", "input_scale", "output_scale")
    keeps_rounded_inputs = True

    layers: dict[str, _Entry]

    def decode(self, layer: Stored) -> HostWeight:
        if layer.name not in self.layers:
            layer.contradicts("quanto_qmap.json does not list it")
        entry = self.layers[layer.name]
        weight = _weight(layer, entry)
        if entry.activations == "none":
            # They are always saved, as 1.
            layer.read("input_scale"), layer.read("output_scale")
            return weight
        grid = _GRIDS[entry.activations]
        outputs = layer.static_rounding(grid, "output_scale", size=weight.shape[0])
        if weight.ndim == 1:
            # A norm rounds only its output.
            layer.read("input_scale")
            return from_parts([Part(weight.astype(np.float32), outputs=outputs)])  # type: ignore[union-attr]
        return from_parts([Part(weight, layer.static_rounding(grid, "input_scale"), outputs)])


def _weight(layer: Stored, entry: _Entry) -> np.ndarray | QArray:
    if entry.weights == "none":
        return np.atleast_1d(layer.read("weight", "float"))
    if "weight" in layer:
        layer.refuse("quanto, but was saved before `freeze`")
    if entry.weights == "qint2" or entry.weights == "qint4":
        return _grouped(layer, int(entry.weights[-1]))
    data = layer.read("weight._data", _GRIDS[entry.weights], (None, None))
    scale = layer.read("weight._scale", "float", (len(data), 1))
    if entry.weights != "qint8":
        return float8_matrix(layer, data, scale)
    return layer.matrix(offset_binary(data, 8), data.shape[1], scale, QFormat(bits=8))


def _grouped(layer: Stored, bits: int) -> QArray:
    """The file has a row for each group. Field `j` of its packed row `p` belongs to group `j * len(packed) + p`."""
    scale = layer.read("weight._scale", "float", (None, 1))
    shift = layer.read("weight._shift", shape=scale.shape)
    packed = layer.read("weight._data._data", "uint8", (ceiling(len(scale) * bits, 8), None))
    codes = np.concatenate([packed >> start & (1 << bits) - 1 for start in range(0, 8, bits)])[: len(scale)]
    # Only the model knows the matrix's shape. One that cannot be right is left for the shape check to name.
    size = packed.shape[1]
    columns = layer.inputs if layer.inputs and layer.inputs % size == codes.size % layer.inputs == 0 else size
    codes, scale, shift = codes.reshape(-1, columns), *(leaf.reshape(-1, columns // size) for leaf in (scale, shift))
    is_point = np.issubdtype(shift.dtype, np.integer)
    if not is_point and shift.dtype != scale.dtype:
        layer.contradicts(f"its shift has dtype {shift.dtype} in place of {scale.dtype}")
    format = QFormat(bits=bits, group_size=size, zero="point" if is_point else "shift")
    return layer.matrix(pack_bits(codes, bits), columns, scale, format, zero=shift)
