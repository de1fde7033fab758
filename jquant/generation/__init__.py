"""Compiled text generation."""

from jquant.generation.api import Generated, generate, stream
from jquant.generation.history import History
from jquant.generation.processors import LogitsProcessor

__all__ = ["Generated", "History", "LogitsProcessor", "generate", "stream"]
