"""Compiled text generation."""

from jquant.generation.api import Generated, generate, stream

__all__ = ["Generated", "generate", "stream"]
