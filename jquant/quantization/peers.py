"""The arithmetic of other tools, as schemes. They are for comparison and migration; the short names lose less."""

import dataclasses
import glob
from collections.abc import Mapping
from typing import Any, Literal

from jquant.errors import SchemeError
from jquant.nn.rounding import DynamicRounding, Grid
from jquant.quantization.recipes import Extremes, HalfExtremes, Ranges, Recipe, Static
from jquant.quantization.rules import ByWidth, Scheme
from jquant_kernels import QFormat

_QUANTO_GRIDS: dict[str, Grid] = {"int8": "int8", "float8": "float8_e4m3fn"}


def _plain(format: QFormat, ranges: Ranges | None = None, **options: Any) -> Recipe:
    options = {"activations": "float"} | options
    return Recipe(format=format, ranges=ranges or Extremes(), scale_dtype="float32", **options)


def ctranslate2(dtype: Literal["int8", "int16"] = "int8") -> Scheme:
    """int8 rounds weights and activations by row. int16 has one scale for a matrix, and float activations."""
    recipes = {
        "int8": _plain(QFormat(bits=8), activations="int8"),
        "int16": _plain(QFormat(bits=16), Extremes(level=1024, per_tensor=True)),
    }
    recipe = recipes[_one_of("CTranslate2's type", dtype, *recipes)]
    return Scheme(dense=recipe, embedding=recipe, head=recipe, gptq=None)


def onnxruntime(path: Literal["onnx", "torch"] = "onnx") -> Scheme:
    """Dynamic quantization, of a graph or a PyTorch model. A row's result depends on the rest of its batch."""
    is_onnx = _one_of("onnxruntime's path", path, "onnx", "torch") == "onnx"
    inputs = DynamicRounding(grid="uint8" if is_onnx else "uint7", rule="asymmetric", per_tensor=True)
    dense = _plain(QFormat(bits=8), Extremes(level=127 if is_onnx else 127.5, per_tensor=True), inputs=inputs)
    table = _plain(QFormat(bits=8, zero="point"), Extremes(per_tensor=True))
    return Scheme(dense=dense, embedding=table if is_onnx else None, head=dense, gptq=None)


def quanto(weights: str = "int8", activations: str | None = None) -> Scheme:
    """optimum-quanto, with the embedding and the head left float. Activations need calibration data."""
    static = None
    if activations is not None:
        static = Static(_QUANTO_GRIDS[_one_of("quanto's `activations`", activations, *_QUANTO_GRIDS)])

    def recipe(format: QFormat) -> Recipe:
        return _plain(format, inputs=static, outputs=static)

    dense: Recipe | ByWidth
    if _one_of("quanto's `weights`", weights, "int8", "float8", "int4", "int2") in _QUANTO_GRIDS:
        dense = recipe(QFormat(bits=8, kind="int" if weights == "int8" else "float8_e4m3fn"))
    else:
        format = QFormat(bits=int(weights[-1]), zero="shift")
        dense = recipe(format)
        for size in (32, 64, 96, 128):
            dense = ByWidth(multiple=size, then=recipe(dataclasses.replace(format, group_size=size)), otherwise=dense)
    return Scheme(dense=dense, norm_outputs=static, gptq=None)


def deepspeed(settings: Mapping[str, Mapping[str, Any]]) -> Scheme:
    """DeepSpeed's `post_init_quant`: settings by a substring of the module's name. Other modules stay float."""
    if not isinstance(settings, Mapping) or not settings:
        raise SchemeError(f"DeepSpeed's `post_init_quant` is {settings!r}; expected settings by module name.")
    rules = []
    for key, entry in settings.items():
        required = {"num_bits", "group_size", "group_dim"}
        if not isinstance(entry, Mapping) or entry.keys() - {"symmetric"} != required:
            raise SchemeError(f"DeepSpeed's entry {key!r} is {entry!r}; it needs {sorted(required)} and nothing else.")
        if not isinstance(entry["group_size"], int) or entry["group_size"] < 1:
            raise SchemeError(f"`group_size` of {key!r} is {entry['group_size']!r}; use a positive whole number.")
        format = QFormat(
            bits=_one_of(f"`num_bits` of {key!r}", entry["num_bits"], 4, 8),
            group_size=entry["group_size"],
            group_axis="input" if _one_of(f"`group_dim` of {key!r}", entry["group_dim"], 0, 1) else "output",
            zero=None if _one_of(f"`symmetric` of {key!r}", entry.get("symmetric", False), False, True) else "shift",
        )
        rules.append((f"*{glob.escape(str(key))}*", _plain(format, HalfExtremes() if format.zero else None)))
    return Scheme(dense=None, rules=tuple(rules), gptq=None)


def from_config(config: Mapping[str, Any]) -> Scheme:
    """The scheme of a `QuantoConfig`'s dict or of a DeepSpeed config."""
    if config.get("quant_method") == "quanto":
        for key in config:
            _one_of(
                "A key of the QuantoConfig", key, "quant_method", "weights", "activations", "modules_to_not_convert"
            )
        scheme = quanto(config.get("weights", "int8"), config.get("activations"))
        skipped = config.get("modules_to_not_convert") or ()
        names = [skipped] if isinstance(skipped, str) else skipped
        return scheme.with_rules({f"*{glob.escape(name)}": None for name in names})
    section = config.get("weight_quantization", config)
    if isinstance(section, Mapping) and "post_init_quant" in section:
        return deepspeed(section["post_init_quant"])
    raise SchemeError(
        f"A config with the keys {list(config)} is neither a QuantoConfig nor DeepSpeed's `weight_quantization` with "
        "`post_init_quant`; use one of those, a short name or a jquant.Scheme."
    )


def _one_of(subject: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise SchemeError(f"{subject} is {value!r}; use {' or '.join(map(repr, choices))}.")
    return value
