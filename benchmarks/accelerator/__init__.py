"""Checks, tunes and times the kernels on a GPU or TPU. Run `python -m benchmarks.accelerator` in a checkout."""

import sys
from pathlib import Path

# So that the project need not be installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "kernels"))
