"""The one Transformer, built from a spec."""

from jquant.models.io import Output
from jquant.models.origin import Origin
from jquant.models.transformer import Transformer

__all__ = ["Origin", "Output", "Transformer"]
