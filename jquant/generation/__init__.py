"""Compiled text generation."""

from jquant.generation.api import Generated, LogitsError, generate, stream
from jquant.generation.history import History
from jquant.generation.processors import LogitsProcessor

__all__ = ["Generated", "History", "LogitsError", "LogitsProcessor", "generate", "stream"]
