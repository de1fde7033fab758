import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jquant import specs
from jquant_kernels import BackendName, KeyValues, Rotation


@dataclasses.dataclass(kw_only=True)
class Context:
    """What the layers of a stack share during one pass. Sequences start at slot 0 and any padding follows them.

    Attributes:
        starts: `[B]`, how many tokens each sequence had before this pass.
        lengths: `[B]`, the length of each whole sequence, without padding.
        positions: `[B, T]`, what position encodings see.
        extents: `[B]`, the last position of each whole sequence plus one, on which some rotations depend.
        spans: `[B, T, 2]`, the first slot and the end of each token's text, if a row holds several.
        needed: `[B, T]`, false for padding, which layers may leave out. None if there is no padding.
        rotations: the cosines and sines of each rotation that a layer has used.
        buffers: keys and values by layer, which layers read and replace. None if the pass has no cache.
        offsets: `[B]` for each windowed layer, the position that its slot 0 holds.
        memory: `[B, S, D]`, the encoder's output, if `buffers` does not hold its keys and values.
        cross_attentions: for each cross-attention so far, a function from some heads to their weights `[B, H, T, S]`.
    """

    dtype: np.dtype
    backend: BackendName
    starts: jax.Array
    lengths: jax.Array
    positions: jax.Array
    extents: jax.Array
    spans: jax.Array | None = None
    needed: jax.Array | None = None
    rotations: dict[specs.Rotary, Rotation] = dataclasses.field(default_factory=dict)
    buffers: dict[str, KeyValues] | None = None
    offsets: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    shared_bias: jax.Array | None = None
    memory: jax.Array | None = None
    memory_lengths: jax.Array | None = None
    cross_attentions: list[Callable[[slice], jax.Array]] = dataclasses.field(default_factory=list)

    def first_slots(self, layer: str) -> jax.Array:
        """`[B]`: where in this layer's buffers each sequence's first token of the pass goes."""
        return self.starts - self.offsets[layer] if layer in self.offsets else self.starts
