"""Pallas kernels for TPU v4 to v7. docs/tpu-kernels.md describes the layout and the variants."""

from jquant_kernels.tpu.backend import TpuBackend

__all__ = ["TpuBackend"]
