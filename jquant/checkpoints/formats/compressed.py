"""compressed-tensors, as LLM Compressor writes it."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
import pydantic

from jquant.checkpoints.formats.base import Format, Settings, Size, Stored, matches
from jquant.checkpoints.formats.packing import (
    as_bytes,
    blocks_to_rows,
    ceiling,
    fields,
    float8_matrix,
    offset_binary,
    sorted_by_group,
)
from jquant.checkpoints.tensors import LazyTensor
from jquant.errors import UnsupportedModelError
from jquant.nn.rounding import DynamicRounding, Grid, Rounding, StaticRounding
from jquant.nn.weights import HostWeight, Part, from_parts
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import pack_bits

_Layout = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
_Empty = Annotated[None, pydantic.BeforeValidator(lambda value: value or None)]
_GRIDS: dict[tuple[str, int], Grid] = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "float8_e4m3fn"}
# A checkpoint does not record its layers' classes, which targets may name.
_EMBEDDING = re.compile(r"(embed\w*|wte|wpe|shared)$")


class _Spec(Settings, frozen=True):
    num_bits: Literal[2, 4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block", "token"]
    group_size: Size | Literal[-1] | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: Literal[True, False] = False

    def __str__(self) -> str:
        return f"{'dynamic' if self.dynamic else 'static'} {self.type}{self.num_bits} per-{self.strategy}"


class _Group(Settings, frozen=True):
    targets: list[str]
    format: Literal[_Layout, None] = None
    weights: _Spec | None = None
    input_activations: _Spec | None = None
    output_activations: _Spec | None = None


class CompressedTensors(Format, frozen=True):
    suffixes = (
        *("weight_packed", "weight_shape", "weight_g_idx"),
        *(f"{of}_{name}" for of in ("weight", "input", "output") for name in ("scale", "zero_point")),
    )

    format: Literal[_Layout, "mixed-precision"]
    config_groups: dict[str, _Group]
    kv_cache_scheme: _Empty = None
    sparsity_config: _Empty = None
    transform_config: _Empty = None

    def tidy(self, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        for name, group in self.config_groups.items():
            if group.weights is None and group.input_activations and group.input_activations.dynamic:
                raise UnsupportedModelError(
                    f"{name} has dynamic activations with float weights; that is not supported."
                )
        return tensors

    def decode(self, layer: Stored) -> HostWeight:
        group = self._group(layer)
        weight = _weight(layer, group.weights) if group.weights else layer.read("weight", "float", (None, None))
        inputs = _input_rounding(layer, group.input_activations) if group.input_activations else None
        outputs = _static_rounding(layer, group.output_activations, "output", weight.shape[0])
        return from_parts([Part(weight, inputs, outputs)])

    def _group(self, layer: Stored) -> _Group:
        """A layer's own name counts before a pattern, and that before its class."""
        groups = {target: group for group in self.config_groups.values() for target in group.targets}
        patterns = (target for target in sorted(groups) if target[:3] == "re:" and matches(target[3:], layer.name))
        kind = "Embedding" if _EMBEDDING.search(layer.name) else "Linear"
        target = layer.name if layer.name in groups else next(patterns, kind)
        return groups.get(target) or layer.contradicts("no entry of config_groups targets it")


def _weight(layer: Stored, spec: _Spec) -> QArray:
    bits, is_packed = spec.num_bits, "weight_packed" in layer
    if spec.dynamic or spec.strategy == "token" or (spec.type == "float" and (bits != 8 or not spec.symmetric)):
        layer.refuse(f"{spec} weights")
    if is_packed and spec.type == "int":
        rows, columns = map(int, layer.read("weight_shape", "int64", (2,)))
        weight = layer.read("weight_packed", "int32", (rows, ceiling(columns * bits, 32)))
    else:
        weight = layer.read("weight", "int8" if spec.type == "int" else None, (None, None))
        rows, columns = weight.shape
    block_rows, size = _block(layer, spec, rows, columns)
    shape = (ceiling(rows, block_rows), ceiling(columns, size))
    scale = blocks_to_rows(layer.read("weight_scale", "float", shape), block_rows, rows)
    if spec.type == "float":
        return float8_matrix(layer, weight, scale, size)
    if not is_packed and int(offset_binary(weight, bits).max()) >> bits:
        layer.contradicts(f"its weight does not fit in {bits} bits")
    stream, zero, order = as_bytes(weight) if is_packed else pack_bits(offset_binary(weight, bits), bits), None, None
    if "weight_zero_point" in layer or not spec.symmetric:
        if layer.read("weight_zero_point").dtype == np.int32:
            words = layer.read("weight_zero_point", "int32", (ceiling(shape[0] * bits, 32), shape[1]))
            zero = fields(words.T, bits, shape[0]).T
        else:
            zero = offset_binary(layer.read("weight_zero_point", "int8", shape), bits)
        zero = blocks_to_rows(zero, block_rows, rows)
    # -1 everywhere stands for no order.
    if "weight_g_idx" in layer and ((groups := layer.read("weight_g_idx", "int32", (columns,))) != -1).any():
        stream, order = sorted_by_group(layer, stream, bits, groups, size)
    return layer.matrix(
        stream, columns, scale, QFormat(bits=bits, group_size=size, zero="point"), zero=zero, order=order
    )


def _block(layer: Stored, spec: _Spec, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    match spec:
        case _Spec(strategy="tensor"):
            return rows, columns
        case _Spec(strategy="channel") | _Spec(strategy="group", group_size=-1):
            return 1, columns
        case _Spec(strategy="group", group_size=int(size)):
            return 1, size
        case _Spec(strategy="block", block_structure=(block_rows, size)):
            return block_rows, size
    layer.contradicts(f"the strategy {spec.strategy!r} has no size")


def _grid(layer: Stored, spec: _Spec) -> Grid:
    return _GRIDS.get((spec.type, spec.num_bits)) or layer.refuse(f"{spec} activations")


def _input_rounding(layer: Stored, spec: _Spec) -> Rounding | None:
    if not spec.dynamic:
        return _static_rounding(layer, spec, "input", 1)
    if spec.strategy not in ("token", "group") or (spec.type == "float" and not spec.symmetric):
        layer.refuse(f"{spec} inputs")
    size = spec.group_size if spec.strategy == "group" and spec.group_size != -1 else None
    return DynamicRounding(
        grid=_grid(layer, spec), rule="symmetric" if spec.symmetric else "asymmetric", group_size=size
    )


def _static_rounding(layer: Stored, spec: _Spec | None, side: str, size: int) -> StaticRounding | None:
    if spec is None:
        return None
    if spec.dynamic or spec.strategy != "tensor":
        layer.refuse(f"{spec} {side}s")
    if not spec.symmetric:
        layer.read(f"{side}_zero_point")
    return layer.static_rounding(_grid(layer, spec), f"{side}_scale", f"{side}_zero_point", size=size)
