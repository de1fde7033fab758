"""Finds a checkpoint's format, and puts one lazy weight in place of each quantized layer's tensors."""

import functools
from collections.abc import Mapping
from typing import Any

from jquant.checkpoints.files import Files
from jquant.checkpoints.formats.awq import Awq
from jquant.checkpoints.formats.base import Format, Stored
from jquant.checkpoints.formats.bitsandbytes import BitsAndBytes
from jquant.checkpoints.formats.compressed import CompressedTensors
from jquant.checkpoints.formats.fp8 import Fp8
from jquant.checkpoints.formats.gptq import Gptq
from jquant.checkpoints.formats.quanto import Quanto
from jquant.checkpoints.formats.quark import Quark
from jquant.checkpoints.tensors import LazyTensor, LazyWeight, Tensors
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.nn.weights import HostWeight

_METHODS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "quark": Quark,
}


def declared_format(config: Mapping[str, Any]) -> Format | None:
    """The format that config.json names."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if not isinstance(method, str) or method not in _METHODS:
        raise UnsupportedModelError(
            f"The quant_method {method!r:.80} is not supported. Supported: {', '.join(_METHODS)}, and saved "
            "optimum-quanto models."
        )
    return _METHODS[method].parse(settings, f"The {method} quantization_config")


def undeclared_format(tensors: Mapping[str, LazyTensor], files: Files | None) -> Format | None:
    """The format that the tensors show, for tools that keep their settings outside config.json."""

    def settings(name: str, tool: str) -> dict[str, Any]:
        if files is None or (content := files.read_json(name)) is None:
            raise CheckpointError(f"The checkpoint has {tool} tensors, but no quantization_config and no {name}.")
        return content

    if any(name.endswith((".weight._scale", ".input_scale")) for name in tensors):
        return Quanto.parse({"layers": settings("quanto_qmap.json", "quantized")}, "quanto_qmap.json")
    if any(name.endswith(".qweight") for name in tensors):
        return Gptq.parse(settings("quantize_config.json", "GPTQ or AWQ"), "quantize_config.json")
    return None


def decoded(tensors: Mapping[str, LazyTensor], format: Format) -> Tensors:
    """`tensors` with a `weight` for each layer that has any of the format's tensors."""
    tensors, endings = format.tidy(tensors), [f".{suffix}" for suffix in format.suffixes]
    layers = {name.removesuffix(ending): None for name in tensors for ending in endings if name.endswith(ending)}
    if not layers:
        raise CheckpointError(f"The config says that the checkpoint is {type(format).__name__}, but no layer is.")
    rest, weights = dict(tensors), {}
    for layer in layers:
        stored = Stored.claim(layer, ("weight", *format.suffixes), rest)
        weights[f"{layer}.weight"] = LazyWeight(functools.partial(_decode, format, stored))
    return {**rest, **weights}


def _decode(format: Format, layer: Stored, inputs: int | None) -> HostWeight:
    layer.inputs = inputs
    weight = format.decode(layer)
    layer.check_all_read()
    return weight
