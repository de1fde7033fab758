"""Vector kernels for x86-64 and Arm processors, generated with llvmlite and called by XLA."""

from jquant_kernels.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
