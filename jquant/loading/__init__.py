"""From a checkpoint to a model: convert, quantize and pack, one layer at a time."""

from jquant.loading.load import load

__all__ = ["load"]
