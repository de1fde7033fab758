"""AMD Quark's real-quantized export."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pydantic

from jquant.checkpoints.formats.base import Format, Settings, Size, Stored
from jquant.checkpoints.formats.packing import (
    as_bytes,
    ceiling,
    float8_matrix,
    nibbles,
    offset_binary,
    powers_of_two,
    transposed_nibbles,
)
from jquant.checkpoints.tensors import LazyTensor
from jquant.errors import UnsupportedModelError
from jquant.nn.rounding import DynamicRounding, Grid, Rounding, StaticRounding
from jquant.nn.weights import HostWeight, Part, from_parts
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import pack_bits

_Dtype = Literal["int4", "uint4", "int8", "uint8", "fp4", "fp8_e4m3", "fp8_e5m2"]
_GRIDS: dict[_Dtype, Grid] = {
    "int4": "int4",
    "uint4": "uint4",
    "int8": "int8",
    "uint8": "uint8",
    "fp4": "float4_e2m1fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_E2M1 = np.arange(16, dtype=np.uint8).view("float4_e2m1fn").astype(np.float32)


class _Spec(Settings, frozen=True):
    dtype: _Dtype
    qscheme: Literal["per_tensor", "per_channel", "per_group"]
    ch_axis: int | None = None
    group_size: Size | Literal[-1] | None = None
    symmetric: bool | None = None
    is_dynamic: bool | None = None
    round_method: Literal["half_even", None] = None
    scale_format: Literal["e8m0", "float32", None] = None
    scale_calculation_mode: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _one_stage(cls, content: Any) -> Any:
        if isinstance(content, list):
            raise UnsupportedModelError("Quark's quantization in two stages (a list of specs) is not supported.")
        return content

    def __str__(self) -> str:
        return f"{'dynamic' if self.is_dynamic else 'static'} {self.dtype} {self.qscheme} (ch_axis {self.ch_axis})"


class _Layer(Settings, frozen=True):
    weight: _Spec | None = None
    input_tensors: _Spec | None = None
    output_tensors: _Spec | None = None


class _Export(Settings, frozen=True):
    pack_method: Literal["reorder", "order"] = "reorder"
    weight_format: Literal["real_quantized"] = "real_quantized"


class Quark(Format, frozen=True):
    suffixes = tuple(f"{of}_{name}" for of in ("weight", "input", "output") for name in ("scale", "zero_point"))

    export: _Export
    global_quant_config: _Layer
    layer_quant_config: dict[str, _Layer] | None = None
    layer_type_quant_config: dict[str, _Layer] | None = None
    kv_cache_quant_config: dict[str, _Layer] | None = None
    exclude: list[str] | None = None
    kv_cache_post_rope: Literal[False, None] = None
    softmax_quant_spec: None = None
    algo_config: list[dict[str, Any]] | dict[str, Any] | None = None

    def tidy(self, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        """Biases become floats. The config never says that they are quantized, so the tensors decide."""
        if rotated := [name for name in tensors if name.endswith("_rotation")]:
            raise UnsupportedModelError(f"Quark's rotations, such as {rotated[0]}, are not supported.")
        steps = self.algo_config if isinstance(self.algo_config, list) else [self.algo_config or {}]
        if any(step.get(key) for step in steps for key in ("r3", "r4", "online_r1_rotation")):
            raise UnsupportedModelError("Quark's rotations at run time (r3, r4, online r1) are not supported.")
        # These leave no tensor behind, so the layer would pass for a plain float one.
        tables = (self.layer_quant_config, self.layer_type_quant_config, self.kv_cache_quant_config)
        for config in (self.global_quant_config, *(entry for table in tables for entry in (table or {}).values())):
            if config.weight is not None and config.weight.is_dynamic:
                raise UnsupportedModelError("Quark's dynamic weights are not supported.")
            sides = (config.input_tensors, config.output_tensors)
            if config.weight is None and any(side is not None and side.is_dynamic for side in sides):
                raise UnsupportedModelError("Quark's dynamic activations with float weights are not supported.")
        tidied = dict(tensors)
        for name in (name.removesuffix(".bias_scale") for name in tensors if name.endswith(".bias_scale")):
            shape = tensors.get(f"{name}.bias", tensors[f"{name}.bias_scale"]).shape
            stored = Stored.claim(name, ("bias", "bias_scale", "bias_zero_point"), tidied)
            tidied[f"{name}.bias"] = LazyTensor(shape, functools.partial(_bias, stored))
        return tidied

    def decode(self, layer: Stored) -> HostWeight:
        config = self._config_of(layer.name)
        weight = self._weight(layer, config.weight)
        inputs = _input_rounding(layer, config.input_tensors) if config.input_tensors else None
        outputs = _static_rounding(layer, config.output_tensors, "output", weight.shape[0])
        return from_parts([Part(weight, inputs, outputs)])

    def _config_of(self, name: str) -> _Layer:
        def matching(table: dict[str, _Layer] | None) -> list[_Layer]:
            return [entry for glob, entry in (table or {}).items() if fnmatch.fnmatchcase(name, glob)]

        # The cache's last entry comes before all others, and rounds the outputs even of an excluded layer.
        for_cache = matching(self.kv_cache_quant_config)[-1:]
        if any(fnmatch.fnmatchcase(name, glob) for glob in self.exclude or ()):
            return _Layer(output_tensors=for_cache[0].output_tensors if for_cache else None)
        by_type = [entry for kind, entry in (self.layer_type_quant_config or {}).items() if kind.endswith("Linear")]
        return next(iter([*for_cache, *matching(self.layer_quant_config), *by_type]), self.global_quant_config)

    def _weight(self, layer: Stored, spec: _Spec | None) -> np.ndarray | QArray:
        match spec:
            case None:
                return layer.read("weight", "float", (None, None))
            case _Spec(dtype="fp4", qscheme="per_group", scale_format="e8m0", group_size=int(size)) if size > 0:
                stream = layer.read("weight", "uint8", (None, None))
                columns, format = 2 * stream.shape[1], QFormat(bits=4, kind="table", group_size=size)
                scale = powers_of_two(layer.read("weight_scale", "uint8", (len(stream), ceiling(columns, size))))
                return layer.matrix(stream, columns, scale, format, table=_E2M1)
            case _Spec(qscheme="per_channel", ch_axis=0) | _Spec(qscheme="per_tensor") if "fp8" in spec.dtype:
                weight = layer.read("weight", _GRIDS[spec.dtype], (None, None))
                scale = layer.read("weight_scale", "float", (len(weight) if spec.qscheme == "per_channel" else 1, 1))
                return float8_matrix(layer, weight, scale)
            case (
                _Spec(qscheme="per_group", ch_axis=-1 | 1, group_size=int())
                | _Spec(qscheme="per_channel", ch_axis=0)
                | _Spec(qscheme="per_tensor", dtype="int8" | "uint8")
            ) if "int" in spec.dtype:
                return self._integers(layer, spec)
        layer.refuse(f"{spec} weights")

    def _integers(self, layer: Stored, spec: _Spec) -> QArray:
        bits, is_grouped = int(spec.dtype[-1]), spec.qscheme == "per_group"

        def read(suffix: str, shape: tuple[int | None, int | None]) -> np.ndarray:
            if bits == 8:
                values = layer.read(suffix, spec.dtype, shape)
                return offset_binary(values, 8) if spec.dtype == "int8" else values
            words = layer.read(suffix, "int32", (shape[0], shape[1] and ceiling(shape[1], 8)))
            codes = nibbles(words, interleaved=self.export.pack_method == "reorder")[:, : shape[1]]
            # Flipping the sign bit turns two's complement into offset binary.
            return codes ^ 8 if spec.dtype == "int4" else codes

        codes = read("weight", (None, None))
        # Grouped weights are stored input first, and all scales and zeros have the outputs last.
        rows, columns = codes.shape[::-1] if is_grouped else codes.shape
        size = spec.group_size if is_grouped and spec.group_size and spec.group_size > 0 else columns
        shape = (ceiling(columns, size), 1 if spec.qscheme == "per_tensor" else rows)
        scale, zero = layer.read("weight_scale", "float", shape), read("weight_zero_point", shape)
        by_row = codes.T if is_grouped else codes
        stream = transposed_nibbles(codes) if is_grouped and bits == 4 else pack_bits(by_row, bits)
        format = QFormat(bits=bits, group_size=size, zero="point")
        return layer.matrix(as_bytes(stream), columns, scale.T, format, zero=zero.T)


def _input_rounding(layer: Stored, spec: _Spec) -> Rounding | None:
    grid = _GRIDS[spec.dtype]
    rule: Literal["symmetric", "asymmetric"] = "asymmetric" if spec.symmetric is False else "symmetric"
    size = spec.group_size if spec.qscheme == "per_group" and spec.group_size != -1 else None
    match spec:
        case _Spec(is_dynamic=False | None):
            return _static_rounding(layer, spec, "input", 1)
        case _Spec(qscheme="per_group") if spec.ch_axis != -1:
            pass
        case _Spec(qscheme="per_group", scale_format="e8m0", scale_calculation_mode="even") if "fp" in spec.dtype:
            return DynamicRounding(grid=grid, rule="microscaling", group_size=size)
        case _Spec(scale_format="e8m0"):
            layer.refuse(f"{spec} inputs in the scale_calculation_mode {spec.scale_calculation_mode!r}")
        case _Spec(qscheme="per_group") | _Spec(qscheme="per_channel", ch_axis=1 | -2) if "u" not in grid:
            return DynamicRounding(grid=grid, rule=rule if "int" in grid else "symmetric", group_size=size)
    layer.refuse(f"{spec} inputs")


def _static_rounding(layer: Stored, spec: _Spec | None, side: str, size: int) -> StaticRounding | None:
    if spec is None:
        return None
    if spec.is_dynamic or spec.qscheme != "per_tensor":
        layer.refuse(f"{spec} {side}s")
    if "int" in spec.dtype and spec.symmetric is False and f"{side}_zero_point" not in layer:
        layer.contradicts(f"its asymmetric {side}s have no zero point")
    return layer.static_rounding(_GRIDS[spec.dtype], f"{side}_scale", f"{side}_zero_point", size=size)


def _bias(layer: Stored) -> np.ndarray:
    codes, scale = layer.read("bias", shape=(None,)), layer.read("bias_scale", "float")
    zero = layer.read("bias_zero_point") if "bias_zero_point" in layer else np.zeros(1)
    if not {scale.size, zero.size} <= {1, codes.size}:
        layer.refuse(f"a bias of {codes.size} codes, {scale.size} scales and {zero.size} zero points")
    return (codes.astype(np.float32) - zero.ravel().astype(np.float32)) * scale.ravel().astype(np.float32)
