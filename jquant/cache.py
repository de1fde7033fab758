"""The state that a decoder carries from one call to the next."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels import KeyValues

_FORK_SLOTS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Cache:
    """A plain pytree of fixed-size buffers. A call takes one and returns the next, so donate it under `jit`.

    Attributes:
        layers: the keys and values of each self-attention.
        lengths: `[B]`, how many slots each sequence has filled.
        memory: the keys and values of each cross-attention, computed once. If it has fewer rows than `layers`,
            adjacent sequences share one.
        memory_lengths: how many slots each row of `memory` has filled.
    """

    layers: dict[str, KeyValues]
    lengths: jax.Array
    memory: dict[str, KeyValues] = dataclasses.field(default_factory=dict)
    memory_lengths: jax.Array | None = None

    @property
    def capacity(self) -> int:
        return next(iter(self.layers.values())).capacity

    def grown(self, capacity: int) -> "Cache":
        """The same contents in longer buffers."""
        return dataclasses.replace(self, layers=_padded(self.layers, capacity))

    def with_memory_capacity(self, capacity: int) -> "Cache":
        return dataclasses.replace(self, memory=_padded(self.memory, capacity))

    def repeated(self, copies: int) -> "Cache":
        """Each sequence `copies` times in a row. The copies share their `memory`."""
        return self.reordered(jnp.arange(len(self.lengths) * copies) // copies)

    def reordered(self, sources: jax.Array) -> "Cache":
        """Row `b` becomes row `sources[b]`, which must have the same `memory`."""
        layers, lengths = jax.tree.map(lambda buffer: buffer[sources], (self.layers, self.lengths))
        return dataclasses.replace(self, layers=layers, lengths=lengths)

    def forked(self, sources: jax.Array, starts: jax.Array) -> "Cache":
        """`reordered` in place, where row `b` agrees with its source before slot `starts[b]` and no source changes."""
        lengths, size = self.lengths[sources], min(_FORK_SLOTS, self.capacity)
        State = tuple[dict[str, KeyValues], jax.Array]

        def copy_some(state: State) -> State:
            layers, starts = state
            row = (starts < lengths).argmax().astype(jnp.int32)

            def copy(buffer: jax.Array) -> jax.Array:
                corner = (0, starts[row], 0)[: buffer.ndim - 1]
                shape = (1, buffer.shape[1], size, *buffer.shape[3:])
                slots = lax.dynamic_slice(buffer, (sources[row], *corner), shape)
                return lax.dynamic_update_slice(buffer, slots, (row, *corner))

            return jax.tree.map(copy, layers), starts.at[row].add(size)

        layers, _ = lax.while_loop(lambda state: (state[1] < lengths).any(), copy_some, (self.layers, starts))
        return dataclasses.replace(self, layers=layers, lengths=lengths)


def _padded(buffers: dict[str, KeyValues], capacity: int) -> dict[str, KeyValues]:
    def pad(buffer: jax.Array) -> jax.Array:
        return jnp.pad(buffer, [(0, capacity - size if axis == 2 else 0) for axis, size in enumerate(buffer.shape)])

    return jax.tree.map(pad, buffers)
