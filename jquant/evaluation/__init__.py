"""Measures what quantization costs. The model class for lm-evaluation-harness is in `jquant.evaluation.harness`."""

from jquant.evaluation.batches import Batch
from jquant.evaluation.comparison import evaluate
from jquant.evaluation.extras import MissingExtraError
from jquant.evaluation.fidelity import Baseline, Fidelity
from jquant.evaluation.layers import LayerError, layer_errors
from jquant.evaluation.plotting import plot
from jquant.evaluation.report import Report, Result
from jquant.evaluation.speech import Speech
from jquant.evaluation.speed import Speed, measure_speed
from jquant.evaluation.text import Text
from jquant.evaluation.translation import Translation

__all__ = [
    "Baseline",
    "Batch",
    "Fidelity",
    "LayerError",
    "MissingExtraError",
    "Report",
    "Result",
    "Speech",
    "Speed",
    "Text",
    "Translation",
    "evaluate",
    "layer_errors",
    "measure_speed",
    "plot",
]
