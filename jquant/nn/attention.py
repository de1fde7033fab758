"""Self-attention and attention over an encoder's output."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jquant_kernels
from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Dense, apply_to_needed
from jquant.nn.norm import optional_norm
from jquant.nn.padding import length_mask
from jquant.nn.positions import attention_position, slot_distances
from jquant_kernels import AttentionOptions, KeyValues


class SelfAttention(nnx.Module):
    """`slot` names this layer's buffers in the cache."""

    def __init__(self, spec: specs.SelfAttention, width: int, slot: str) -> None:
        self.spec, self.slot = spec, slot
        query_width, key_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.qkv = Dense(width, (query_width, key_width, key_width), use_bias=spec.qkv_bias)
        self.output = Dense(query_width, width, use_bias=spec.output_bias)
        self.query_norm = optional_norm(spec.head_norm, spec.head_dim)
        self.key_norm = optional_norm(spec.head_norm, spec.head_dim)
        self.position = attention_position(spec.position)

    def empty_buffers(self, batch: int, capacity: int, dtype: DTypeLike) -> KeyValues:
        return KeyValues.zeros(batch, self.spec.num_kv_heads, capacity, self.spec.head_dim, dtype)

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        spec = self.spec
        batch, count, _ = x.shape
        heads = apply_to_needed(self.qkv, x, context.needed).reshape(batch, count, -1, spec.head_dim)
        if spec.clip is not None:
            heads = jnp.clip(heads, -spec.clip, spec.clip)
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys, values = jnp.split(heads, (spec.num_heads, spec.num_heads + spec.num_kv_heads), axis=2)
            heads = jnp.concatenate([self.query_norm(queries), self.key_norm(keys), values], axis=2, dtype=x.dtype)
        starts, rotation = context.first_slots(self.slot), self.position.rotation(context)
        cached = () if context.buffers is None else (context.buffers[self.slot], starts)
        queries, seen = jquant_kernels.split_heads(heads, spec.num_kv_heads, rotation, *cached, backend=context.backend)
        if context.buffers is not None:
            context.buffers[self.slot] = seen
        options = AttentionOptions(
            scale=_scale(spec),
            causal=spec.causal,
            window=spec.window,
            soft_cap=spec.soft_cap,
            packed=context.spans is not None,
            may_round=self.qkv.is_quantized and self.qkv.activations in jquant_kernels.OPTIONAL_ROUNDING,
        )
        bias = context.shared_bias
        if bias is None:
            distances = slot_distances(context, starts, count, seen.capacity)
            bias = self.position.score_bias(distances, queries * options.scale)
        # Padding comes last, so causality alone hides it.
        ends = starts + count if spec.causal else context.lengths
        ends = ends if context.spans is None else context.spans
        mixed = jquant_kernels.attention(queries, seen, ends, options, bias=bias, backend=context.backend)
        return self.output.finish(mixed.reshape(batch, count, -1), residual, needed=context.needed)


class CrossAttention(nnx.Module):
    def __init__(self, spec: specs.CrossAttention, width: int, slot: str) -> None:
        self.spec, self.slot = spec, slot
        inner = spec.num_heads * spec.head_dim
        self.query = Dense(width, inner, use_bias=spec.bias)
        self.key_value = Dense(spec.memory_width, (inner, inner), use_bias=spec.bias)
        self.output = Dense(inner, width, use_bias=spec.bias)

    def project(self, memory: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Keys and values `[B, S, H, head_dim]`."""
        projected = apply_to_needed(self.key_value, memory, length_mask(lengths, memory.shape[1]))
        keys, values = jnp.split(projected.reshape(*memory.shape[:2], -1, self.spec.head_dim), 2, axis=2)
        return keys, values

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        batch, count, _ = x.shape
        assert context.memory_lengths is not None
        queries = apply_to_needed(self.query, x, context.needed)
        # Beams are adjacent rows that share one row of memory, which is then read once for all of them.
        queries = queries.reshape(len(context.memory_lengths), -1, self.spec.num_heads, self.spec.head_dim)
        if context.memory is None:
            assert context.buffers is not None
            seen = context.buffers[self.slot]
        else:
            seen = KeyValues.of(*self.project(context.memory, context.memory_lengths))
        options = AttentionOptions(scale=_scale(self.spec), causal=False)
        context.cross_attentions.append(
            functools.partial(_weights, queries, seen, context.memory_lengths, options.scale)
        )
        mixed = jquant_kernels.attention(queries, seen, context.memory_lengths, options, backend=context.backend)
        return self.output.finish(mixed.reshape(batch, count, -1), residual, needed=context.needed)


def _weights(queries: jax.Array, seen: KeyValues, lengths: jax.Array, scale: float, heads: slice) -> jax.Array:
    keys = seen.keys[:, heads].astype(jnp.float32)
    if seen.key_scale is not None:
        keys *= seen.key_scale[:, heads, :, None]
    scores = jnp.einsum("bthd,bhsd->bhts", queries[:, :, heads], keys, precision="highest")
    return jax.nn.softmax(scores * scale, where=jnp.arange(seen.capacity) < lengths[:, None, None, None])


def _scale(spec: specs.SelfAttention | specs.CrossAttention) -> float:
    return spec.head_dim**-0.5 if spec.scale is None else spec.scale
