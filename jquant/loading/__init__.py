"""From a checkpoint to a model and back: convert, quantize and pack, one layer at a time."""

from jquant.loading.load import load
from jquant.loading.saving import convert, save

__all__ = ["convert", "load", "save"]
