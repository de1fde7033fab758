"""Quantization that looks at what flows through a model, one stage of one block at a time."""

from jquant.quantization.calibration.driver import calibrate
from jquant.quantization.calibration.probing import probe
from jquant.quantization.calibration.texts import read_calibration

__all__ = ["calibrate", "probe", "read_calibration"]
