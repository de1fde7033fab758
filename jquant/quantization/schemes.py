"""The schemes that have short names."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from jquant.errors import SchemeError
from jquant.quantization.peers import from_config
from jquant.quantization.recipes import Extremes, PowerOfTwo, Recipe
from jquant.quantization.rules import AWQ, ByWidth, Equalization, Scheme, SmoothQuant
from jquant_kernels import QFormat


@runtime_checkable
class Config(Protocol):
    """Such as transformers' `QuantoConfig`."""

    def to_dict(self) -> dict[str, Any]: ...


type SchemeLike = str | Scheme | Config | Mapping[str, Any]

# Tables hold whole numbers, which kernels look up as bytes. This one was fitted by Lloyd's algorithm to groups of 32
# draws from Student's t (8 degrees of freedom). On trained weights its squared error is a fifth below even steps'.
_BELL = (-127, -97, -75, -58, -43, -31, -20, -10, 0, 10, 20, 31, 44, 59, 77, 104)
_NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
_TWICE_E2M1 = (-12, -8, -6, -4, -3, -2, -1, 0, 0, 1, 2, 3, 4, 6, 8, 12)

_INT8 = Recipe(format=QFormat(bits=8, group_size=32), ranges=Extremes())
_INT4 = Recipe(format=QFormat(bits=4, kind="table", group_size=32), table=_BELL)
_INT3 = Recipe(format=QFormat(bits=3, group_size=32))
_INT2 = Recipe(format=QFormat(bits=2, group_size=32, zero="shift"))
_W8A8 = Recipe(format=QFormat(bits=8), activations="int8")
_FP8 = Recipe(format=QFormat(bits=8, kind="float8_e4m3fn"), scale_dtype="float32")

# A head's errors go straight into the logits, and a few of its inputs can be a hundred times larger than the rest.
_HEAD8 = Recipe(format=_INT8.format, activations="precise")
_HEAD6 = Recipe(format=QFormat(bits=6, group_size=32), activations="precise")
# Just under what llama.cpp's Q4_0 spends on a head: 6.56 bits a weight at these widths, and 8.5 at others.
_SMALL_HEAD = ByWidth(
    multiple=256, then=_HEAD6, otherwise=Recipe(format=QFormat(bits=8, group_size=64), activations="precise")
)

# On a coarse grid, an enlarged weight costs the rest of its group more.
_MILD = Equalization(power=0.15)


def _eight_bits(dense: Recipe, **options: Any) -> Scheme:
    return Scheme(dense=dense, embedding=_INT8, head=_HEAD8, **options)


def _four_bits(dense: Recipe, **options: Any) -> Scheme:
    return Scheme(dense=dense, embedding=dense, head=_SMALL_HEAD, **options)


SCHEMES = {
    "int8": _eight_bits(_INT8, smoothing=Equalization()),
    "int4": _four_bits(_INT4, smoothing=_MILD),
    "int3": Scheme(dense=_INT3, embedding=_INT4, head=_HEAD6, smoothing=_MILD),
    "int2": Scheme(dense=_INT2, embedding=_INT4, head=_HEAD6, needs_calibration=True),
    "int2-rtn": Scheme(dense=_INT2, embedding=_INT4, head=_HEAD6, gptq=None),
    "int4-rtn": _four_bits(Recipe(format=QFormat(bits=4, group_size=32), ranges=Extremes(level=7.5)), gptq=None),
    "int4-awq": _four_bits(_INT4, smoothing=AWQ()),
    "nf4": _four_bits(Recipe(format=QFormat(bits=4, kind="table", group_size=64), table=_NF4), smoothing=_MILD),
    "mxfp4": _four_bits(Recipe(format=_INT4.format, table=_TWICE_E2M1, ranges=PowerOfTwo()), smoothing=_MILD),
    "fp8": _eight_bits(_FP8),
    "fp8-e5m2": _eight_bits(dataclasses.replace(_FP8, format=QFormat(bits=8, kind="float8_e5m2"))),
    "w8a8": _eight_bits(_W8A8, smoothing=Equalization(power=0.25)),
    "w8a8-fp8": _eight_bits(dataclasses.replace(_FP8, activations="fp8")),
    "w8a8-smooth": _eight_bits(_W8A8, smoothing=SmoothQuant()),
}
FLOAT = Scheme(dense=None)


def resolve_scheme(scheme: SchemeLike | None) -> Scheme:
    """The scheme that a short name, a `QuantoConfig` or DeepSpeed's `weight_quantization` dict stands for."""
    if scheme is None or isinstance(scheme, Scheme):
        return scheme or FLOAT
    if isinstance(scheme, Config | Mapping):
        return from_config(scheme.to_dict() if isinstance(scheme, Config) else scheme)
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise SchemeError(f"Unknown quantization scheme {scheme!r}; use {', '.join(SCHEMES)} or a jquant.Scheme.")
    return SCHEMES[scheme]
