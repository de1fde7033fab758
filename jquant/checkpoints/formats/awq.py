"""AWQ, in AutoAWQ's GEMM and GEMV layouts."""

from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic

from jquant.checkpoints.formats.base import Format, Size, Stored
from jquant.checkpoints.formats.packing import as_bytes, ceiling, fields, nibbles, transposed_nibbles
from jquant.checkpoints.tensors import LazyTensor
from jquant.errors import UnsupportedModelError
from jquant_kernels import QArray, QFormat


class Awq(Format, frozen=True):
    suffixes = ("qweight", "qzeros", "scales")

    bits: Literal[4] = 4
    group_size: Size | Literal[-1] = 128
    zero_point: Literal[True] = True
    version: Annotated[Literal["gemm", "gemv"], pydantic.BeforeValidator(lambda name: str(name).lower())] = (
        pydantic.Field("gemm", validation_alias=pydantic.AliasChoices("version", "format"))
    )

    def tidy(self, tensors: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
        for name in tensors:
            if name.endswith(".scales") and f"{name.removesuffix('scales')}qweight" not in tensors:
                raise UnsupportedModelError(f"AWQ's scaled activation functions, such as {name}, are not supported.")
        return tensors

    def decode(self, layer: Stored) -> QArray:
        words = layer.read("qweight", "int32", (None, None))
        height, width = len(words), 8 * words.shape[1]
        rows, columns = (width, height) if self.version == "gemm" else (height, width)
        size = columns if self.group_size == -1 else self.group_size
        groups = ceiling(columns, size)
        if groups > 1 and columns % size:
            layer.contradicts(f"its {columns} inputs do not form groups of {size}")
        if self.version == "gemm":
            stream = transposed_nibbles(nibbles(words, interleaved=True))
            zero = nibbles(layer.read("qzeros", "int32", (groups, rows // 8)), interleaved=True).T
            scale = layer.read("scales", "float", (groups, rows)).T
        else:
            # Zeros pad the groups to whole words, and the words to cover a multiple of 1,024 inputs.
            step = ceiling(128, size)
            padded = ceiling(ceiling(groups, 8), step) * step
            stream, zero = as_bytes(words), fields(layer.read("qzeros", "int32", (rows, padded)), 4, groups)
            scale = layer.read("scales", "float", (rows, 8 * padded))
            if scale[:, groups:].any() or not scale[:, groups - 1].any():
                layer.contradicts(f"its scales are not those of groups of {size}")
        format = QFormat(bits=4, group_size=size, zero="point")
        return layer.matrix(stream, columns, scale[:, :groups], format, zero=zero)
