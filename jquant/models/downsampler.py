"""Attention blocks that shorten a sequence of speech frames."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.models.block import Block
from jquant.nn.attention import SelfAttention
from jquant.nn.context import Context
from jquant.nn.convolution import Conv
from jquant.nn.dense import Dense
from jquant.nn.feed_forward import FeedForward
from jquant.nn.norm import Norm, normalize
from jquant.nn.padding import zero_padding


class DownsamplingBlock(nnx.Module):
    def __init__(self, spec: specs.Downsampler) -> None:
        def conv() -> Conv:
            return Conv(spec.width, 2 * spec.width, spec.size, stride=spec.stride, padding=spec.stride // 2)

        self.residual_norm, self.residual_conv = Norm(spec.norm, spec.width), conv()
        self.attention_norm, self.attention_conv = Norm(spec.norm, spec.width), conv()
        self.attention = SelfAttention(spec.attention, spec.width, slot="")
        self.feed_forward_norm = Norm(spec.norm, spec.width)
        self.feed_forward = FeedForward(spec.feed_forward, spec.width)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Context]:
        def shorten(norm: Norm, conv: Conv) -> jax.Array:
            return jax.nn.glu(conv(zero_padding(norm(x), context.lengths).astype(context.dtype)))

        shorter = dataclasses.replace(
            context, needed=None, lengths=jnp.maximum(self.residual_conv.output_length(context.lengths), 1)
        )
        y = shorten(self.residual_norm, self.residual_conv).astype(jnp.float32)
        y += self.attention(shorten(self.attention_norm, self.attention_conv), shorter)
        return y + self.feed_forward(self.feed_forward_norm(y).astype(context.dtype), shorter), shorter


class Downsampler(nnx.Module):
    def __init__(self, spec: specs.Downsampler, width: int) -> None:
        self.entry = None if spec.entry is None else Block(spec.entry, width, 0)
        self.projection = None if width == spec.width else Dense(width, spec.width)
        self.projection_norm = None if width == spec.width else Norm(spec.norm, spec.width)
        self.blocks = nnx.List(DownsamplingBlock(spec) for _ in range(spec.num_blocks))

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """The shorter sequences and their lengths."""
        if self.entry is not None:
            x = self.entry(x, context)
        if self.projection is not None:
            x = normalize(self.projection_norm, self.projection(x.astype(context.dtype)))
        for block in self.blocks:
            x, context = block(x, context)
        return x, context.lengths
