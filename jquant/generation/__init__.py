"""Compiled text generation."""

from jquant.generation.api import Generated, generate, generate_many, stream
from jquant.generation.history import History
from jquant.generation.processors import LogitsProcessor
from jquant.generation.reuse import PromptCache
from jquant.generation.scoring import Scored, score
from jquant.generation.stepping import decode_step, prefill

__all__ = [
    "Generated",
    "History",
    "LogitsProcessor",
    "PromptCache",
    "Scored",
    "decode_step",
    "generate",
    "generate_many",
    "prefill",
    "score",
    "stream",
]
