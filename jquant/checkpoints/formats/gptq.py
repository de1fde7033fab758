"""GPTQ, as GPTQModel and AutoGPTQ write it."""

from typing import Any, Literal

import numpy as np
import pydantic

from jquant.checkpoints.formats.base import Format, Size, Stored, matches
from jquant.checkpoints.formats.packing import as_bytes, ceiling, fields, sorted_by_group
from jquant_kernels import QArray, QFormat


class Gptq(Format, frozen=True):
    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    bits: Literal[2, 3, 4, 8]
    group_size: Size | Literal[-1] = -1
    sym: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = pydantic.Field(
        "gptq", validation_alias=pydantic.AliasChoices("checkpoint_format", "format")
    )
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Literal[False] = False
    dynamic: dict[str, dict[str, Any]] | None = None

    def decode(self, layer: Stored) -> QArray:
        for pattern, overrides in (self.dynamic or {}).items():
            if not pattern.startswith("-:") and matches(pattern.removeprefix("+:"), layer.name):
                own = self.model_dump() | overrides | {"dynamic": None}
                return self.parse(own, f"The GPTQ config for {layer.name}").decode(layer)
        words = layer.read("qweight", "int32", (None, None))
        groups = layer.read("g_idx", "int32", (None,)) if "g_idx" in layer else None
        columns, rows = 32 * len(words) // self.bits if groups is None else len(groups), words.shape[1]
        if len(words) != ceiling(columns * self.bits, 32):
            layer.contradicts(f"qweight has shape {words.shape}, which is not {columns} inputs of {self.bits} bits")
        size = columns if self.group_size == -1 else self.group_size
        scale = layer.read("scales", "float", (ceiling(columns, size), rows))
        stream, order = as_bytes(words.T), None
        if groups is not None:
            stream, order = sorted_by_group(layer, stream, self.bits, groups, size)
        format = QFormat(bits=self.bits, group_size=size, zero="point")
        return layer.matrix(stream, columns, scale.T, format, zero=self._zeros(layer, *scale.shape).T, order=order)

    def _zeros(self, layer: Stored, groups: int, rows: int) -> np.ndarray:
        words = layer.read("qzeros", "int32", (groups, ceiling(rows * self.bits, 32))).view(np.uint32)
        if self.checkpoint_format == "gptq_v2":
            zeros = fields(words, self.bits, rows)
        elif self.bits == 3:
            zeros = (fields(words, 3, rows) + 1) % 8
        else:
            # The writer subtracts 1 from all fields at once, so a zero point of 0 borrows from its neighbour.
            zeros = fields(words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1)), self.bits, rows)
        middle = 1 << (self.bits - 1)
        for wrong, label in ((middle + 1, "gptq_v2"), (middle - 1, "gptq")):
            if self.sym and (zeros == wrong).all():
                layer.contradicts(
                    f"it is symmetric, but as {self.checkpoint_format} its zero points are {wrong} and not {middle}. "
                    f"The file is mislabelled; set checkpoint_format to {label!r}"
                )
        return zeros
