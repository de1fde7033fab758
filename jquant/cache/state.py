"""The cache, and what can be done with its rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant.cache import buffers
from jquant.cache.buffers import Buffers
from jquant.cache.windows import Window
from jquant.errors import InputError

type Rows = ArrayLike | Sequence[int]

# The length of a row that has lost keys which it needs. It exceeds every capacity, so the row's results are NaN.
_LOST = 2**30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Cache:
    """A plain pytree of fixed-size buffers. A call takes one and returns the next, so donate it under `jit`.

    Attributes:
        layers: the keys and values of each self-attention.
        lengths: `[B]`, how many tokens each sequence has.
        windows: the layers that keep only recent tokens.
        memory: the keys and values of each cross-attention, computed once. If it has fewer rows than `layers`,
            adjacent sequences share one.
        memory_lengths: how many slots each row of `memory` has filled.
    """

    layers: Buffers
    lengths: jax.Array
    windows: tuple[Window, ...] = ()
    memory: Buffers = dataclasses.field(default_factory=dict)
    memory_lengths: jax.Array | None = None

    @property
    def capacity(self) -> int:
        """The length that a sequence may reach."""
        return (self.windows[0] if self.windows else next(iter(self.layers.values()))).capacity

    @property
    def shortest_rewind(self) -> jax.Array:
        """`[B]`: the least length, other than 0, to which each row can be rewound."""
        return jnp.stack([jnp.zeros_like(self.lengths), *(window.shortest_rewind for window in self.windows)]).max(0)

    def rewound(self, lengths: ArrayLike) -> "Cache":
        """Forgets each row's tokens from `lengths` on. See `shortest_rewind`."""
        lengths = jnp.minimum(jnp.asarray(lengths, jnp.int32), self.lengths)
        too_far = (lengths != 0) & (lengths < self.shortest_rewind)
        is_lost = too_far | ((lengths != 0) & (self.lengths >= _LOST))
        if not isinstance(too_far, jax.core.Tracer) and too_far.any():
            row = too_far.argmax()
            raise InputError(
                f"Row {row} of the cache cannot go back to {lengths[row]} tokens, as the keys before its window are "
                f"gone; rewind it to {self.shortest_rewind[row]} or more, or to 0."
            )
        windows = tuple(dataclasses.replace(w, offsets=jnp.where(lengths == 0, 0, w.offsets)) for w in self.windows)
        return dataclasses.replace(self, lengths=jnp.where(is_lost, _LOST, lengths), windows=windows)

    def grown(self, capacity: int) -> "Cache":
        """The same contents with another capacity, which may be less if the sequences fit."""
        if not isinstance(self.lengths, jax.core.Tracer) and capacity < self.lengths.max() <= self.capacity:
            raise InputError(f"A row of {self.lengths.max()} tokens does not fit {capacity} slots; rewind it first.")
        # More slots must not revive a row whose keys did not fit.
        lengths = jnp.where(self.lengths > min(capacity, self.capacity), _LOST, self.lengths)
        layers = buffers.resized(self._whole_layers, capacity)
        windows = tuple(dataclasses.replace(window, capacity=capacity) for window in self.windows)
        for window in windows:
            layers |= buffers.resized(window.own(self.layers), window.size)
        return dataclasses.replace(self, layers=layers, lengths=lengths, windows=windows)

    def with_memory_capacity(self, capacity: int) -> "Cache":
        return dataclasses.replace(self, memory=buffers.resized(self.memory, capacity))

    def repeated(self, copies: int) -> "Cache":
        """Each sequence `copies` times in a row. The copies share their `memory`."""
        return self.reordered(jnp.arange(len(self.lengths) * copies) // copies)

    def reordered(self, sources: Rows) -> "Cache":
        """Row `b` becomes row `sources[b]`, which must have the same `memory`."""
        sources, count = jnp.asarray(sources), len(self.lengths)
        is_missing = (sources < -count) | (sources >= count)
        if not isinstance(is_missing, jax.core.Tracer) and is_missing.any():
            raise InputError(f"A cache of {count} rows has no row {sources[is_missing.argmax()]}.")
        layers, lengths, windows = _taken((self.layers, self.lengths, self.windows), sources)
        lengths = jnp.where(is_missing, _LOST, lengths)
        return dataclasses.replace(self, layers=layers, lengths=lengths, windows=windows)

    def forked(self, sources: jax.Array, starts: jax.Array) -> "Cache":
        """`reordered` in place, where row `b` agrees with its source before token `starts[b]` and no source changes."""
        lengths, windows = _taken((self.lengths, self.windows), sources)
        layers = buffers.copied(self._whole_layers, sources, starts, lengths)
        for old, new in zip(self.windows, windows, strict=True):
            first = jnp.where(old.offsets == new.offsets, jnp.maximum(starts - new.offsets, 0), 0)
            layers |= buffers.copied(old.own(self.layers), sources, first, lengths - new.offsets)
        return dataclasses.replace(self, layers=layers, lengths=lengths, windows=windows)

    def rows(self, indices: Rows) -> "Cache":
        """These rows, each with a `memory` of its own."""
        indices = jnp.asarray(indices)
        memory, memory_lengths = _taken((self.memory, self.memory_lengths), indices // self._sharers)
        return dataclasses.replace(self.reordered(indices), memory=memory, memory_lengths=memory_lengths)

    def with_rows(self, rows: Rows, other: "Cache") -> "Cache":
        """Puts the sequences of `other`, a cache that is no longer than this one, into `rows`.

        An index past the last row is ignored. Rows that share their `memory` are replaced together.
        """

        def put(rows: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
            return lambda values, new: values.at[rows].set(new, mode="drop")

        rows = jnp.asarray(rows)
        memory_rows = rows[:: self._sharers] // self._sharers
        return Cache(
            layers=buffers.with_rows(self.layers, rows, other.layers),
            lengths=put(rows)(self.lengths, other.lengths),
            windows=tuple(
                dataclasses.replace(window, offsets=put(rows)(window.offsets, new.offsets))
                for window, new in zip(self.windows, other.windows, strict=True)
            ),
            memory=buffers.with_rows(self.memory, memory_rows, other.memory),
            memory_lengths=jax.tree.map(put(memory_rows), self.memory_lengths, other.memory_lengths),
        )

    def opened(self, counts: jax.Array, columns: int) -> "Cache":
        """With room in every buffer for a pass of `columns` tokens, of which `counts[b]` are real."""
        return self._with_windows(lambda w, own: w.with_room(own, self.lengths, self.lengths + counts, columns))

    def closed(self, written: Buffers, counts: jax.Array) -> "Cache":
        """An opened cache after its pass, in the shapes that it had before."""
        lengths = self.lengths + counts
        if self.windows:
            lengths = jnp.where(self.lengths < self.shortest_rewind, _LOST, lengths)
        cache = dataclasses.replace(self, layers={name: written[name] for name in self.layers}, lengths=lengths)
        return cache._with_windows(lambda window, own: window.trimmed(own, lengths))

    @property
    def offsets(self) -> dict[str, jax.Array]:
        """The position of each row's slot 0, in each windowed layer."""
        return {name: window.offsets for window in self.windows for name in window.layers}

    @property
    def _whole_layers(self) -> Buffers:
        windowed = {name for window in self.windows for name in window.layers}
        return {name: layer for name, layer in self.layers.items() if name not in windowed}

    @property
    def _sharers(self) -> int:
        return 1 if self.memory_lengths is None else len(self.lengths) // len(self.memory_lengths)

    def _with_windows(self, change: Callable[[Window, Buffers], tuple[Window, Buffers]]) -> "Cache":
        layers, windows = dict(self.layers), list(self.windows)
        for index, window in enumerate(self.windows):
            windows[index], changed = change(window, window.own(layers))
            layers |= changed
        return dataclasses.replace(self, layers=layers, windows=tuple(windows))


def _taken(tree: Any, rows: jax.Array) -> Any:
    return jax.tree.map(lambda array: array[rows], tree)
