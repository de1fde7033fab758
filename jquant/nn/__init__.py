"""Layers that hold float or quantized weights, and the functions behind them, for use in any NNX model."""

from jquant.nn.dense import Dense, Embed
from jquant.nn.layer import QParam
from jquant_kernels import QArray, QFormat, dequantize, expert_matmul, lookup, matmul, pack

__all__ = ["Dense", "Embed", "QArray", "QFormat", "QParam", "dequantize", "expert_matmul", "lookup", "matmul", "pack"]
