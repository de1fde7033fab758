"""Moves slots about in the buffers of several layers at once. In every array, rows are axis 0 and slots axis 2."""

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels import KeyValues

type Buffers = dict[str, KeyValues]

_FORK_SLOTS = 8


def resized(buffers: Buffers, size: int) -> Buffers:
    def resize(buffer: jax.Array) -> jax.Array:
        buffer = buffer[:, :, :size]
        return jnp.pad(buffer, [(0, size - length if axis == 2 else 0) for axis, length in enumerate(buffer.shape)])

    return jax.tree.map(resize, buffers)


def sliced(buffers: Buffers, starts: jax.Array, size: int) -> Buffers:
    """`size` slots of each row, from its own start."""
    cut = jax.vmap(lambda row, start: lax.dynamic_slice_in_dim(row, start, size, axis=1))
    return jax.tree.map(lambda buffer: cut(buffer, starts), buffers)


def with_rows(buffers: Buffers, rows: jax.Array, others: Buffers) -> Buffers:
    def put(buffer: jax.Array, other: jax.Array) -> jax.Array:
        return buffer.at[rows, :, : other.shape[2]].set(other, mode="drop")

    return jax.tree.map(put, buffers, others)


def copied(buffers: Buffers, sources: jax.Array, starts: jax.Array, stops: jax.Array) -> Buffers:
    """Row `b` takes at least the slots from `starts[b]` to `stops[b]` of row `sources[b]`, in place."""
    State = tuple[Buffers, jax.Array]

    def copy_some(state: State) -> State:
        buffers, starts = state
        row = (starts < stops).argmax().astype(jnp.int32)

        def copy(buffer: jax.Array) -> jax.Array:
            corner = (0, starts[row], 0)[: buffer.ndim - 1]
            shape = (1, buffer.shape[1], min(_FORK_SLOTS, buffer.shape[2]), *buffer.shape[3:])
            slots = lax.dynamic_slice(buffer, (sources[row], *corner), shape)
            return lax.dynamic_update_slice(buffer, slots, (row, *corner))

        return jax.tree.map(copy, buffers), starts.at[row].add(_FORK_SLOTS)

    return lax.while_loop(lambda state: (state[1] < stops).any(), copy_some, (buffers, starts))[0]
