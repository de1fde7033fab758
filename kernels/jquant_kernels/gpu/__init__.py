"""Mosaic GPU kernels for NVIDIA GPUs from Ampere on."""

from jquant_kernels.gpu.backend import GpuBackend
from jquant_kernels.gpu.target import CHIPS, Chip

__all__ = ["CHIPS", "Chip", "GpuBackend"]
