"""The state that a decoder carries from one call to the next."""

import dataclasses

import jax

from jquant_kernels import KeyValues


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Cache:
    """A plain pytree of fixed-size buffers. A call takes one and returns the next, so donate it under `jit`.

    Attributes:
        layers: the keys and values of each self-attention.
        lengths: `[B]`, how many slots each sequence has filled.
        memory: the keys and values of each cross-attention, computed once.
        memory_lengths: `[B]`, how many slots of `memory` are filled.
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

        def pad(buffer: jax.Array) -> jax.Array:
            widths = [(0, capacity - self.capacity if axis == 2 else 0) for axis in range(buffer.ndim)]
            return jax.numpy.pad(buffer, widths)

        return dataclasses.replace(self, layers=jax.tree.map(pad, self.layers))
