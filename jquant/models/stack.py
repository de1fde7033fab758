"""A front end and its blocks: an encoder or a decoder."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jquant import specs
from jquant.cache import Cache, Window
from jquant.models.block import Block
from jquant.models.downsampler import Downsampler
from jquant.models.frontends import build_frontend, embed
from jquant.models.io import HeadChoice, Output, StackInputs
from jquant.nn.attention import SelfAttention
from jquant.nn.context import Context
from jquant.nn.dense import Dense, Embed
from jquant.nn.norm import normalize, optional_norm
from jquant.nn.padding import length_mask, reorder, tokens_first
from jquant.nn.placement import on_mesh
from jquant.nn.positions import RelativeBuckets, slot_distances
from jquant_kernels import BackendName


class Stack(nnx.Module):
    def __init__(self, spec: specs.StackSpec, vocabulary: specs.Vocabulary | None) -> None:
        self.frontend = build_frontend(spec.frontend, spec.width, vocabulary)
        self.position = None if spec.shared_position is None else RelativeBuckets(spec.shared_position)
        self.blocks = nnx.List(Block(block, spec.width, index) for index, block in enumerate(spec.blocks))
        self.final_norm = optional_norm(spec.final_norm, spec.width)
        projected = spec.projected_width
        self.projection = None if projected is None else Dense(spec.width, projected, use_bias=False)
        self.downsampler = None if spec.downsampler is None else Downsampler(spec.downsampler, spec.width)

    def bodies[Body: nnx.Module](self, kind: type[Body]) -> Iterator[Body]:
        for block in self.blocks:
            for branch in block.spec.branches:
                if isinstance(body := getattr(block, branch.name), kind):
                    yield body

    def empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
        """A cache for the self-attentions."""
        bodies = list(self.bodies(SelfAttention))
        # A bias that all layers share needs them to have the same slots.
        widths = {body.spec.window for body in bodies if body.spec.window} if self.position is None else set()
        windows = tuple(
            Window(
                layers=tuple(body.slot for body in bodies if body.spec.window == width),
                width=width,
                capacity=capacity,
                offsets=jnp.zeros(batch, jnp.int32),
            )
            for width in sorted(widths)
        )
        sizes = {name: window.size for window in windows for name in window.layers}
        layers = {body.slot: body.empty_buffers(batch, sizes.get(body.slot, capacity), dtype) for body in bodies}
        return Cache(layers=layers, lengths=jnp.zeros(batch, jnp.int32), windows=windows)

    @on_mesh
    def __call__(
        self,
        inputs: StackInputs,
        embedding: Embed | None,
        dtype: np.dtype,
        backend: BackendName,
        *,
        cache: Cache | None = None,
        encoded: Output | None = None,
        output_hidden_states: bool = False,
        output_cross_attentions: HeadChoice = False,
    ) -> Output:
        batch = jax.tree.leaves(inputs)[0].shape[0]
        starts = jnp.zeros(batch, jnp.int32) if cache is None else cache.lengths
        embedded = embed(self.frontend, inputs, embedding, starts, dtype)
        x, counts = embedded.hidden, embedded.counts
        lengths = starts + counts if inputs.lengths is None else inputs.lengths
        positions = jnp.arange(x.shape[1])[None] if embedded.positions is None else embedded.positions
        context = Context(
            dtype=dtype,
            backend=backend,
            starts=starts,
            lengths=lengths,
            positions=positions,
            spans=inputs.spans,
            needed=_needed(inputs, counts, x.shape[1]),
            extents=lengths if inputs.position_ids is None else positions.max(1) + 1,
        )
        if cache is not None:
            cache = cache.opened(counts, x.shape[1])
            context.buffers, context.offsets = cache.layers | cache.memory, cache.offsets
            context.memory_lengths = cache.memory_lengths
        elif encoded is not None:
            context.memory, context.memory_lengths = as_memory(encoded, dtype)
        if self.position is not None:
            distances = slot_distances(context, starts, x.shape[1], x.shape[1] if cache is None else cache.capacity)
            context.shared_bias = self.position.score_bias(distances, None)

        states = []
        for block in self.blocks:
            states.append(x)
            x = block(x, context)
        x = normalize(self.final_norm, x)
        if self.projection is not None:
            x = self.projection(x.astype(dtype)).astype(jnp.float32)
        states.append(x)
        if self.downsampler is not None:
            x, counts = self.downsampler(x, context)
        if cache is not None:
            assert context.buffers is not None
            cache = cache.closed(context.buffers, counts)
            # Under `jit` an overflow cannot raise, and it must not pass for a result.
            x = jnp.where(cache.lengths[:, None, None] <= cache.capacity, x, jnp.nan)

        as_given = None if embedded.order is None else jnp.argsort(embedded.order, axis=1)
        weights = _cross_attentions(context, output_cross_attentions, as_given, encoded)
        return Output(
            last_hidden_state=reorder(x, as_given).astype(dtype),
            attention_mask=reorder(length_mask(counts, x.shape[1]), as_given),
            hidden_states=tuple(reorder(state, as_given) for state in states) if output_hidden_states else None,
            cross_attentions=weights,
            past_key_values=cache,
        )


def _needed(inputs: StackInputs, counts: jax.Array, width: int) -> jax.Array | None:
    if inputs.spans is not None:
        return inputs.spans[..., 0] < inputs.spans[..., 1]
    return None if inputs.mask is None else length_mask(counts, width)


def _cross_attentions(
    context: Context, choice: HeadChoice, as_given: jax.Array | None, encoded: Output | None
) -> tuple[jax.Array, ...] | None:
    """The chosen heads' weights, with queries and keys where the caller put them."""
    if not choice:
        return None
    order = None if encoded is None else tokens_first(encoded.attention_mask)

    def weights(layer: int, heads: slice) -> jax.Array:
        found = reorder(context.cross_attentions[layer](heads).swapaxes(1, 2), as_given).swapaxes(1, 2)
        return found if order is None else reorder(found.swapaxes(1, 3), jnp.argsort(order, axis=1)).swapaxes(1, 3)

    if choice is True:
        return tuple(weights(layer, slice(None)) for layer in range(len(context.cross_attentions)))
    return tuple(weights(layer, slice(head, head + 1))[:, 0] for layer, head in choice)


def as_memory(encoded: Output, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """An encoder's output with its padding last, and its lengths."""
    mask = encoded.attention_mask
    return reorder(encoded.last_hidden_state, tokens_first(mask)).astype(dtype), mask.sum(1, dtype=jnp.int32)
