"""Front ends turn a stack's inputs into its first hidden state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jquant import specs
from jquant.models.io import StackInputs
from jquant.nn.convolution import Conv, GroupedConv
from jquant.nn.dense import Dense, Embed
from jquant.nn.feed_forward import activate
from jquant.nn.norm import Norm, normalize, optional_norm
from jquant.nn.padding import length_mask, reorder, tokens_first, zero_padding
from jquant.nn.positions import input_position


@dataclasses.dataclass(frozen=True)
class Embedded:
    """Float32 `hidden` `[B, T, D]`, of which the first `counts[b]` positions are real.

    Attributes:
        positions: `[B, T]`, if they are not the slots.
        order: how the inputs were moved to put their padding last.
    """

    hidden: jax.Array
    counts: jax.Array
    positions: jax.Array | None = None
    order: jax.Array | None = None


class Tokens(nnx.Module):
    def __init__(self, spec: specs.Tokens, width: int, vocabulary: specs.Vocabulary) -> None:
        self.spec = spec
        own = spec.vocabulary
        self.embedding = None if own is None else Embed(own.size, own.width)
        table_width = (own or vocabulary).width
        self.projection = None if table_width == width else Dense(table_width, width, use_bias=False)
        self.positions = None if spec.positions is None else input_position(spec.positions, width)
        self.token_types = None if spec.num_token_types is None else Embed(spec.num_token_types, width, role=None)
        self.norm = optional_norm(spec.norm, width)

    def __call__(self, inputs: StackInputs, shared: Embed, starts: jax.Array, dtype: np.dtype) -> Embedded:
        given = inputs.values if inputs.ids is None else inputs.ids
        assert given is not None
        counts = _counts(inputs.mask, given.shape)
        order = None if inputs.mask is None else tokens_first(inputs.mask)

        def arranged(array: jax.Array) -> jax.Array:
            # Padding may hold any id, even one outside the table.
            return zero_padding(reorder(array, order), counts)

        x = arranged(given)
        if inputs.ids is not None:
            if inputs.shift_behind is not None:
                x = jnp.roll(x, 1, axis=1).at[:, 0].set(inputs.shift_behind)
            x = (self.embedding or shared)(x)
        if inputs.ids is not None or self.spec.scale_given:
            x = x.astype(jnp.float32) * self.spec.scale
        if self.projection is not None:
            x = self.projection(x.astype(dtype))
        x = x.astype(jnp.float32)
        if inputs.position_ids is None:
            positions = zero_padding(starts[:, None] + jnp.arange(x.shape[1]) + self.spec.first_position, counts)
        else:
            positions = arranged(inputs.position_ids)
        if self.token_types is not None:
            types = jnp.zeros_like(positions) if inputs.token_type_ids is None else arranged(inputs.token_type_ids)
            x += self.token_types(types)
        elif self.spec.types_are_tokens and inputs.token_type_ids is not None:
            x += (self.embedding or shared)(arranged(inputs.token_type_ids))
        if self.positions is not None:
            x += self.positions(positions)
        return Embedded(normalize(self.norm, x), counts, positions, order)


class Spectrogram(nnx.Module):
    def __init__(self, spec: specs.Spectrogram, width: int) -> None:
        # The first convolution is small, and its inputs are far from zero-centred.
        self.convs = nnx.List(
            [Conv(spec.num_bands, width, 3, padding=1, role=None), Conv(width, width, 3, stride=2, padding=1)]
        )
        self.positions = Embed(spec.frames, width, role=None)

    def __call__(self, features: jax.Array, counts: jax.Array, dtype: np.dtype) -> Embedded:
        x = features.swapaxes(1, 2)
        for conv in self.convs:
            x = activate("gelu", conv(x.astype(dtype)))
        # These models were trained on windows padded with silence, and attend to all of it.
        return Embedded(x + self.positions(jnp.arange(x.shape[1])), jnp.full_like(counts, x.shape[1]))


class Waveform(nnx.Module):
    def __init__(self, spec: specs.Waveform, width: int) -> None:
        self.spec = spec
        channels = [1, *(layer.channels for layer in spec.layers)]
        self.convs = nnx.List(
            Conv(channels[i], c.channels, c.size, stride=c.stride, use_bias=spec.bias, role="dense" if i else None)
            for i, c in enumerate(spec.layers)
        )
        normalized = channels[1:2] if spec.normalized == "time" else channels[1:]
        self.conv_norms = nnx.List(Norm(specs.LayerNorm(epsilon=1e-5), count) for count in normalized)
        self.feature_norm = Norm(spec.feature_norm, channels[-1])
        self.projection = Dense(channels[-1], width)
        size = spec.position_size
        self.positions = GroupedConv(width, spec.position_groups, size, behind=size // 2, use_bias=True)
        self.norm = optional_norm(spec.norm, width)

    def __call__(self, samples: jax.Array, counts: jax.Array, dtype: np.dtype) -> Embedded:
        x = samples[..., None]
        for index, conv in enumerate(self.convs):
            x, counts = conv(x.astype(dtype)), jnp.maximum(conv.output_length(counts), 1)
            if self.spec.normalized == "channels":
                x = self.conv_norms[index](x)
            elif index == 0:
                x = self.conv_norms[0](x, axis=1, where=length_mask(counts, x.shape[1])[..., None])
            x = activate(self.spec.activation, x)
        x = zero_padding(self.projection(self.feature_norm(x).astype(dtype)), counts)
        return Embedded(normalize(self.norm, x + activate(self.spec.activation, self.positions(x))), counts)


class Features(nnx.Module):
    def __init__(self, spec: specs.Features, width: int) -> None:
        self.norm = Norm(spec.norm, spec.width)
        self.projection = Dense(spec.width, width)

    def __call__(self, features: jax.Array, counts: jax.Array, dtype: np.dtype) -> Embedded:
        x = self.projection(self.norm(features).astype(dtype))
        return Embedded(zero_padding(x.astype(jnp.float32), counts), counts)


Frontend = Tokens | Spectrogram | Waveform | Features


def build_frontend(spec: specs.Frontend, width: int, vocabulary: specs.Vocabulary | None) -> Frontend:
    match spec:
        case specs.Tokens():
            assert vocabulary is not None
            return Tokens(spec, width, vocabulary)
        case specs.Spectrogram():
            return Spectrogram(spec, width)
        case specs.Waveform():
            return Waveform(spec, width)
        case specs.Features():
            return Features(spec, width)


def embed(
    frontend: Frontend, inputs: StackInputs, shared: Embed | None, starts: jax.Array, dtype: np.dtype
) -> Embedded:
    if isinstance(frontend, Tokens):
        assert shared is not None
        return frontend(inputs, shared, starts, dtype)
    assert inputs.values is not None
    return frontend(inputs.values, _counts(inputs.mask, inputs.values.shape), dtype)


def _counts(mask: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
    return jnp.full(shape[0], shape[1], jnp.int32) if mask is None else mask.sum(1, dtype=jnp.int32)
