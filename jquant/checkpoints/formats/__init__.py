"""Decoders of the formats in which other tools save quantized layers. They move bits, and round nothing."""

from jquant.checkpoints.formats.detection import declared_format, decoded, undeclared_format

__all__ = ["declared_format", "decoded", "undeclared_format"]
