"""Schemes, and the rounding of weights to them, with or without data."""

from jquant.quantization import peers
from jquant.quantization.apply import quantize, to
from jquant.quantization.calibration import read_calibration
from jquant.quantization.install import prepared
from jquant.quantization.recipes import Extremes, PowerOfTwo, Recipe, Search, Static
from jquant.quantization.rounding import quantize_array
from jquant.quantization.rules import AWQ, GPTQ, ByWidth, Equalization, Scheme, SmoothQuant
from jquant.quantization.schemes import SCHEMES, SchemeLike, resolve_scheme

__all__ = [
    "AWQ",
    "GPTQ",
    "SCHEMES",
    "ByWidth",
    "Equalization",
    "Extremes",
    "PowerOfTwo",
    "Recipe",
    "Scheme",
    "SchemeLike",
    "Search",
    "SmoothQuant",
    "Static",
    "peers",
    "prepared",
    "quantize",
    "quantize_array",
    "read_calibration",
    "resolve_scheme",
    "to",
]
