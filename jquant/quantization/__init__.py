"""Schemes, and the rounding of weights to them."""

from jquant.quantization.apply import quantize, to
from jquant.quantization.rounding import quantize_array
from jquant.quantization.schemes import Recipe, Scheme, resolve_scheme

__all__ = ["Recipe", "Scheme", "quantize", "quantize_array", "resolve_scheme", "to"]
