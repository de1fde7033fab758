"""Layers that hold float or quantized weights, and the functions behind them, for use in any NNX model."""

from typing import TYPE_CHECKING

import lazy_loader

from jquant_kernels import QArray, QFormat, dequantize, expert_matmul, lookup, matmul, pack

if TYPE_CHECKING:
    from jquant.nn.dense import Dense, Embed
    from jquant.nn.layer import QParam
else:
    # On first use, so that converters can have the types in `weights` without importing Flax.
    __getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"dense": ["Dense", "Embed"], "layer": ["QParam"]})

__all__ = ["Dense", "Embed", "QArray", "QFormat", "QParam", "dequantize", "expert_matmul", "lookup", "matmul", "pack"]
