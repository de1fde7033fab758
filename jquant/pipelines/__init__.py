"""Text or audio in and text, vectors or labels out, with the checkpoint's own tokenizer and settings."""

from jquant.pipelines.encoders.classification import Label
from jquant.pipelines.encoders.masks import Candidate
from jquant.pipelines.encoders.spans import Span
from jquant.pipelines.factory import TASKS, pipeline
from jquant.pipelines.speech.transcript import Segment, Transcript, Word
from jquant.pipelines.text.conversation import Conversation
from jquant.pipelines.text.generation import Piece

__all__ = ["TASKS", "Candidate", "Conversation", "Label", "Piece", "Segment", "Span", "Transcript", "Word", "pipeline"]
