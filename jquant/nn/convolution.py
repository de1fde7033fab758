"""Convolutions along time, on `[B, T, channels]`."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Dense
from jquant.nn.feed_forward import activate
from jquant.nn.layer import Layer, Role
from jquant.nn.norm import Norm


class Conv(Dense):
    """A convolution as a matmul over windows, so that it is quantized like any other. Inputs are time-major."""

    def __init__(
        self,
        channels: int,
        out_features: int,
        size: int,
        *,
        stride: int = 1,
        padding: int = 0,
        use_bias: bool = True,
        role: Role | None = "dense",
    ) -> None:
        super().__init__(size * channels, out_features, use_bias=use_bias, role=role)
        self.size, self.stride, self.padding = size, stride, padding

    def output_length(self, length: jax.Array | int) -> jax.Array | int:
        return (length + 2 * self.padding - self.size) // self.stride + 1

    def __call__(self, x: jax.Array) -> jax.Array:
        span = (self.output_length(x.shape[1]) - 1) * self.stride + 1
        x = jnp.pad(x, ((0, 0), (self.padding, self.padding), (0, 0)))
        return self._multiply(jnp.concatenate([x[:, i : i + span : self.stride] for i in range(self.size)], -1))


class GroupedConv(Layer):
    """A convolution within groups of channels that keeps the length. The weight is `[out, in per group, size]`."""

    def __init__(self, channels: int, groups: int, size: int, *, behind: int, use_bias: bool) -> None:
        super().__init__((channels, channels // groups, size), use_bias=use_bias)
        self.groups, self.padding = groups, (behind, size - 1 - behind)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = lax.conv_general_dilated(
            x,
            self.float_weight().astype(x.dtype),
            window_strides=(1,),
            padding=(self.padding,),
            dimension_numbers=("NWC", "OIW", "NWC"),
            feature_group_count=self.groups,
            precision=lax.Precision.HIGHEST,
        )
        return self.add_bias(y)


class GatedConvolution(nnx.Module):
    def __init__(self, spec: specs.GatedConvolution, width: int) -> None:
        self.activation = spec.activation
        self.up = Dense(width, 2 * width, use_bias=False)
        self.depthwise = GroupedConv(width, width, spec.kernel_size, behind=spec.kernel_size - 1, use_bias=False)
        self.norm = Norm(spec.norm, width)
        self.down = Dense(width, width, use_bias=False)

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        mixed = self.norm(self.depthwise(jax.nn.glu(self.up(x))))
        return self.down.finish(activate(self.activation, mixed).astype(x.dtype), residual)
