"""Quantization that looks at what flows through a model, one stage of one block at a time."""

from jquant.quantization.calibration.driver import calibrate
from jquant.quantization.calibration.guiding import Guide, guides
from jquant.quantization.calibration.texts import read_calibration

__all__ = ["Guide", "calibrate", "guides", "read_calibration"]
