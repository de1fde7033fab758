"""Text in and text out, with the checkpoint's own tokenizer."""

from jquant.pipelines.factory import pipeline

__all__ = ["pipeline"]
