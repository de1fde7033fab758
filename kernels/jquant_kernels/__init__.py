"""Quantized arrays and the operations on them, for CPU, GPU and TPU. Imports neither Flax nor jquant."""

from jquant_kernels.chaining import chained_jit
from jquant_kernels.dispatch.attention import append, attention
from jquant_kernels.dispatch.backends import dequantize, interpreted, pack, place, resolve_backend, unpack
from jquant_kernels.dispatch.dense import float_matmul, lookup, matmul
from jquant_kernels.dispatch.experts import expert_matmul
from jquant_kernels.dispatch.explain import Explanation, explain, verify
from jquant_kernels.dispatch.fusions import activate, feed_forward, fused_matmul, normalize, split_heads, take
from jquant_kernels.dispatch.operands import OPTIONAL_ROUNDING, Activations
from jquant_kernels.errors import JQuantError, KernelWarning, OperandError
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import BackendName, QArray, QFormat
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation

__all__ = [
    "OPTIONAL_ROUNDING",
    "Activations",
    "AttentionOptions",
    "BackendName",
    "Explanation",
    "JQuantError",
    "KernelWarning",
    "KeyValues",
    "Nonlinearity",
    "Normalization",
    "OperandError",
    "QArray",
    "QFormat",
    "Rotation",
    "activate",
    "append",
    "attention",
    "chained_jit",
    "dequantize",
    "expert_matmul",
    "explain",
    "feed_forward",
    "float_matmul",
    "fused_matmul",
    "interpreted",
    "lookup",
    "matmul",
    "normalize",
    "pack",
    "place",
    "resolve_backend",
    "split_heads",
    "take",
    "unpack",
    "verify",
]
