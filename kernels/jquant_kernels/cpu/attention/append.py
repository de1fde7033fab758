"""Writes new keys or values into a cache, in place."""

import dataclasses

import jax
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.values import maximum, minimum
from jquant_kernels.reference import saturate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Append(Handler):
    dtype: np.dtype

    def __call__(self, buffer: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
        # XLA fuses the rounding into whatever makes `new`.
        result = jax.ShapeDtypeStruct(buffer.shape, buffer.dtype)
        return self.call([buffer, saturate(new, self.dtype), starts], [result], aliases={0: 0})

    def emit(self, frame: Frame) -> None:
        buffer, shape = frame.operand("buffer", self.dtype, None, None, None, None)
        batch, heads, capacity, head_dim = shape
        new, (_, count, _, _) = frame.operand("new", self.dtype, batch, None, heads, head_dim)
        starts, _ = frame.operand("starts", np.int32, batch)
        out, _ = frame.result("out", self.dtype, *shape)
        frame.require(out.address.equals(buffer.address), "`out` must be `buffer`")
        for sequence in loop(0, batch):
            start = (starts + sequence).load().astype(np.int64)
            for head in loop(0, heads):
                for position in loop(maximum(0 - start, 0), minimum(count, capacity - start)):
                    target = out + ((sequence * heads + head) * capacity + start + position) * head_dim
                    target.copy_from(new + ((sequence * count + position) * heads + head) * head_dim, head_dim)
