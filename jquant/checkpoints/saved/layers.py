"""A layer as tensors and an entry of the manifest, and back."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jquant.checkpoints.formats.base import Stored
from jquant.checkpoints.saved.manifest import Codes, Dynamic, Manifest, PartEntry, Static
from jquant.checkpoints.saved.spec_json import to_json
from jquant.checkpoints.tensors import LazyTensor, LazyWeight, Tensors
from jquant.nn.rounding import DynamicRounding, Rounding, StaticRounding
from jquant.nn.weights import HostWeight, Part, from_parts
from jquant_kernels import OperandError, QArray, QFormat
from jquant_kernels.bits import packed_width
from jquant_kernels.qarray import TABLE_SIZE

_MATRIX_LEAVES = ("codes", "scale", "zero", "order", "table")
_SUFFIXES = ("weight", *_MATRIX_LEAVES, "input_scale", "input_zero", "output_scale", "output_zero")


def part_entry(part: Part) -> PartEntry:
    def static(rounding: StaticRounding | None) -> Static | None:
        return None if rounding is None else Static(grid=rounding.grid, has_zero=rounding.zero is not None)

    weight, inputs, codes = part.weight, part.inputs, None
    if isinstance(weight, QArray):
        codes = Codes(columns=weight.shape[-1], **{k: to_json(v) for k, v in vars(weight.format).items()})
    return PartEntry(
        codes=codes,
        has_order=getattr(weight, "order", None) is not None,
        inputs=Dynamic(**dataclasses.asdict(inputs)) if isinstance(inputs, DynamicRounding) else static(inputs),
        outputs=static(part.outputs),
    )


def part_tensors(path: str, index: int, part: Part) -> dict[str, np.ndarray]:
    weight = part.weight
    arrays = (
        {name: getattr(weight, name) for name in _MATRIX_LEAVES} if isinstance(weight, QArray) else {"weight": weight}
    )
    for side, rounding in (("input", part.inputs), ("output", part.outputs)):
        if isinstance(rounding, StaticRounding):
            arrays |= {f"{side}_scale": rounding.scale, f"{side}_zero": rounding.zero}
    return {f"{_prefix(path, index)}.{suffix}": array for suffix, array in arrays.items() if array is not None}


def decoded(tensors: Mapping[str, LazyTensor], manifest: Manifest) -> Tensors:
    """`tensors` with a `weight` in place of the parts of each quantized layer."""
    rest, weights = dict(tensors), {}
    for path, entry in manifest.quantized.items():
        prefixes = [_prefix(path, index) for index in range(len(entry.parts))]
        stored = [Stored.claim(prefix, _SUFFIXES, rest) for prefix in prefixes]
        weights[f"{path}.weight"] = LazyWeight(functools.partial(_read_layer, stored, entry.parts))
    return {**rest, **weights}


def _prefix(path: str, index: int) -> str:
    return f"{path}.parts.{index}"


def _read_layer(stored: list[Stored], entries: list[PartEntry], _inputs: int | None) -> HostWeight:
    parts = [_read_part(*pair) for pair in zip(stored, entries, strict=True)]
    first = parts[0].weight.shape
    for layer, part in zip(stored[1:], parts[1:], strict=True):
        shape = part.weight.shape
        if len(shape) < 2 or len(shape) != len(first) or (shape[:-2], shape[-1]) != (first[:-2], first[-1]):
            layer.contradicts(f"its shape {shape} does not go with the first part's {first}")
    return from_parts(parts)


def _read_part(layer: Stored, entry: PartEntry) -> Part:
    weight = layer.read("weight", "float") if entry.codes is None else _read_matrix(layer, entry.codes, entry.has_order)
    if not 1 <= weight.ndim <= 3:
        layer.contradicts(f"its weight has shape {weight.shape}")
    experts = weight.shape[:-2]
    inputs: Rounding | None
    if isinstance(entry.inputs, Dynamic):
        inputs = DynamicRounding(**entry.inputs.model_dump(exclude={"type"}))
    else:
        inputs = _read_static(layer, "input", entry.inputs, (*experts, 1))
    outputs = _read_static(layer, "output", entry.outputs, (*experts, Part(weight).rows))
    layer.check_all_read()
    return Part(weight, inputs, outputs)


def _read_static(layer: Stored, side: str, entry: Static | None, shape: tuple[int, ...]) -> StaticRounding | None:
    if entry is None:
        return None
    zero = layer.read(f"{side}_zero", "float", shape) if entry.has_zero else None
    return StaticRounding(grid=entry.grid, scale=layer.read(f"{side}_scale", "float", shape), zero=zero)


def _read_matrix(layer: Stored, entry: Codes, has_order: bool) -> QArray:
    try:
        format = QFormat(**entry.model_dump(exclude={"columns"}))
    except OperandError as error:
        layer.contradicts(str(error))
    codes = layer.read("codes", "uint8")
    if codes.ndim not in (2, 3) or codes.shape[-1] != packed_width(entry.columns, format.bits):
        layer.contradicts(f"codes has shape {codes.shape}, which is not {entry.columns} columns of {format.bits} bits")
    shape = (*codes.shape[:-1], entry.columns)
    groups = format.scale_shape(shape)
    zero_dtype = "float" if format.zero == "shift" else "uint8" if format.bits <= 8 else "uint16"
    order = layer.read("order", "int32", (*shape[:-2], entry.columns)) if has_order else None
    if order is not None and (np.sort(order) != np.arange(entry.columns)).any():
        layer.contradicts("its order is no permutation")
    return QArray(
        codes=codes,
        scale=layer.read("scale", "float", groups),
        zero=layer.read("zero", zero_dtype, groups) if format.zero else None,
        order=order,
        table=layer.read("table", "float32", (TABLE_SIZE,)) if format.kind == "table" else None,
        format=format,
        shape=shape,
    )
