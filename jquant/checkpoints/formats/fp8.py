"""FP8 with a scale for each block (DeepSeek, transformers) or for each tensor (AutoFP8, Quark's `fp8` export)."""

import re
from collections.abc import Mapping
from typing import Literal

from jquant.checkpoints.formats.base import Format, Size, Stored
from jquant.checkpoints.formats.packing import blocks_to_rows, ceiling, float8_matrix, powers_of_two
from jquant.checkpoints.tensors import LazyTensor
from jquant.nn.rounding import DynamicRounding, Rounding
from jquant.nn.weights import HostWeight, Part, from_parts

_CACHE_SCALE = re.compile(r"\.([kv])_scale$")


class Fp8(Format, frozen=True):
    suffixes = ("weight_scale_inv", "weight_scale", "activation_scale", "input_scale", "output_scale")

    weight_block_size: tuple[Size, Size] | None = (128, 128)
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    scale_fmt: Literal["float", "ue8m0", None] = None

    def tidy(self, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        """The cache's scales were measured on the outputs of the key and value projections, so they apply there."""
        return {_CACHE_SCALE.sub(r".\1_proj.output_scale", name): tensor for name, tensor in tensors.items()}

    def decode(self, layer: Stored) -> HostWeight:
        weight = layer.read("weight", shape=(None, None))
        # Both are multipliers, whatever the name says.
        name = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"
        has_blocks = name == "weight_scale_inv" or "weight_block_size" in self.model_fields_set
        block_rows, size = self.weight_block_size if has_blocks and self.weight_block_size else weight.shape
        shape = (ceiling(len(weight), block_rows), ceiling(weight.shape[1], size))
        scale = layer.read(name, shape=shape)
        is_exponent = scale.dtype.name in ("float8_e8m0fnu", "uint8")
        scale = powers_of_two(scale) if is_exponent else layer.read(name, "float", shape)
        matrix = float8_matrix(layer, weight, blocks_to_rows(scale, block_rows, len(weight)), size)
        inputs: Rounding = DynamicRounding(
            grid="float8_e4m3fn",
            rule="power_of_two" if self.scale_fmt == "ue8m0" else "symmetric",
            group_size=matrix.format.group_size,
        )
        if self.activation_scheme == "static":
            inputs = layer.static_rounding(
                "float8_e4m3fn", "input_scale" if "input_scale" in layer else "activation_scale"
            )
        has_outputs = "output_scale" in layer
        outputs = layer.static_rounding("float8_e4m3fn", "output_scale", size=len(weight)) if has_outputs else None
        return from_parts([Part(matrix, inputs, outputs)])
