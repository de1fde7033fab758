"""Short buffers for the layers that see only a window of recent tokens.

Masks and biases depend on distances alone, so such a layer's slot 0 can stand for any position, and the kernels need
not know. When a buffer is full, the slots that are still needed slide to its front.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cache.buffers import Buffers, resized, sliced

# So many tokens more than the window are kept, so that a row can go back by as many.
REWINDABLE = 64
# The fewest tokens between two slides.
_ROOM = 64
# Buffers are multiples of this, which suits the tiles of every kernel.
_TILE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Window:
    """The layers that have one width of window.

    Attributes:
        layers: their names in the cache.
        width: how many positions a query sees, its own included.
        capacity: the length that a sequence may reach, which their buffers do not show.
        offsets: `[B]`, the position that each row's slot 0 holds.
    """

    layers: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})
    offsets: jax.Array

    @property
    def size(self) -> int:
        """The slots of each buffer."""
        return min(self.capacity, _whole_tiles(self.width + REWINDABLE + _ROOM))

    @property
    def shortest_rewind(self) -> jax.Array:
        return jnp.where(self.offsets > 0, self.offsets + self.width - 1, 0)

    def own(self, buffers: Buffers) -> Buffers:
        return {name: buffers[name] for name in self.layers}

    def with_room(self, buffers: Buffers, starts: jax.Array, stops: jax.Array, count: int) -> tuple["Window", Buffers]:
        """Prepares a pass of `count` columns, whose real tokens have the positions from `starts` to `stops`."""
        offsets, kept = jnp.where(starts == 0, 0, self.offsets), self.width - 1 + REWINDABLE
        if self.size == self.capacity:
            return dataclasses.replace(self, offsets=offsets), buffers
        if kept + count > self.size:
            return dataclasses.replace(self, offsets=offsets), resized(buffers, self.size + _whole_tiles(count))

        def slide(buffers: Buffers, offsets: jax.Array) -> tuple[Buffers, jax.Array]:
            # All rows slide together, or a batch would slide as many times more often as it has rows.
            shifts = jnp.maximum(starts - offsets - kept, 0)
            return resized(sliced(buffers, shifts, kept), self.size), offsets + shifts

        is_full = (stops - offsets > self.size).any()
        buffers, offsets = lax.cond(is_full, slide, lambda *unchanged: unchanged, buffers, offsets)
        return dataclasses.replace(self, offsets=offsets), buffers

    def trimmed(self, buffers: Buffers, stops: jax.Array) -> tuple["Window", Buffers]:
        """Gives back the slots that `with_room` added for a long pass."""
        if buffers[self.layers[0]].capacity == self.size:
            return self, buffers
        shifts = jnp.maximum(stops - self.offsets - self.size, 0)
        return dataclasses.replace(self, offsets=self.offsets + shifts), sliced(buffers, shifts, self.size)


def _whole_tiles(slots: int) -> int:
    return -(-slots // _TILE) * _TILE
