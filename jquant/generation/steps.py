"""The compiled programs of generation: running the encoder, making and filling the cache, and the decode loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jquant import programs
from jquant.cache import Cache
from jquant.generation.history import NO_TOKEN
from jquant.generation.loop import Loop
from jquant.generation.search import Progress, Search
from jquant.models import Output, Transformer
from jquant.models.io import StackInputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A model as a flat list, which a compiled call takes far faster than a tree of modules."""

    leaves: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: Transformer) -> "Weights":
        leaves, structure = jax.tree.flatten(model.anonymous())
        return cls(leaves, _interned(structure))

    def model(self) -> Transformer:
        return jax.tree.unflatten(self.structure, self.leaves)


@functools.lru_cache(maxsize=64)
def _interned(structure: Any) -> Any:
    """The first of equal structures, which `jit` then recognizes by identity and need not compare on each call."""
    return structure


@programs.jit
def encode(weights: Weights, source: StackInputs) -> Output:
    model = weights.model()
    assert model.encoder is not None
    return model.encoder(source, model.embedding, model.dtype, model.backend)


@functools.partial(programs.jit, static_argnames=("batch", "capacity", "memory_capacity", "dtype"))
def empty_cache(
    weights: Weights,
    encoded: Output | None,
    *,
    batch: int,
    capacity: int,
    memory_capacity: int | None,
    dtype: str | None,
) -> Cache:
    cache = weights.model().init_cache(batch, capacity, encoder_outputs=encoded, dtype=dtype)
    return cache if memory_capacity is None else cache.with_memory_capacity(memory_capacity)


@functools.partial(programs.jit, donate_argnames="cache")
def prefill(weights: Weights, cache: Cache, ids: jax.Array, start: ArrayLike, lengths: jax.Array) -> Cache:
    """Writes `ids` `[B, T]`, the tokens from slot `start` on of sequences of `lengths`, to the cache.

    Each sequence's last token is left to the decode loop, so no logits are needed here.
    """
    cache = dataclasses.replace(cache, lengths=jnp.minimum(start, lengths - 1))
    mask = (jnp.arange(ids.shape[1]) + start < lengths[:, None] - 1) & (ids != NO_TOKEN)
    filled = weights.model().run(StackInputs(ids=ids, mask=mask, lengths=lengths), cache=cache).past_key_values
    assert filled is not None
    return filled


@functools.partial(programs.jit, static_argnames=("copies", "capacity"))
def repeat(cache: Cache, copies: int, capacity: int) -> Cache:
    return cache.grown(capacity).repeated(copies)


@functools.partial(programs.jit, donate_argnames="cache")
def rewind(cache: Cache, length: ArrayLike) -> Cache:
    return cache.rewound(length)


@programs.jit
def shortest_rewind(cache: Cache) -> jax.Array:
    return cache.shortest_rewind


@functools.partial(programs.jit, static_argnames="capacity")
def grow(caches: tuple[Cache, ...], progress: Progress, capacity: int) -> tuple[tuple[Cache, ...], Progress]:
    return tuple(cache.grown(capacity) for cache in caches), progress.grown(capacity)


@functools.partial(programs.jit, static_argnames="capacity")
def grow_memory(cache: Cache, capacity: int) -> Cache:
    return cache.with_memory_capacity(capacity)


@functools.partial(programs.jit, static_argnames=("seats", "copies", "capacity"))
def open_seats[Tree](
    caches: tuple[Cache, ...], state: Tree, *, seats: int, copies: int, capacity: int
) -> tuple[tuple[Cache, ...], Tree]:
    """The caches and the state of a queue, from those of one prompt."""
    rows = jnp.zeros(seats, jnp.int32)
    caches = tuple(cache.rewound(0).grown(capacity).rows(rows).repeated(copies) for cache in caches)
    return caches, jax.tree.map(lambda leaf: leaf[None][rows], state)


@functools.partial(programs.jit, static_argnames="copies", donate_argnames="cache")
def seat_cache(cache: Cache, new: Cache, seat: ArrayLike, *, copies: int) -> Cache:
    """Gives a seat's rows those of `new`, or copies of its only one."""
    new = new.grown(min(new.capacity, cache.capacity)).repeated(copies // len(new.lengths))
    return cache.with_rows(seat * copies + jnp.arange(copies), new)


@functools.partial(programs.jit, donate_argnames="state")
def seat_state[Tree](state: Tree, new: Tree, seat: ArrayLike) -> Tree:
    return jax.tree.map(lambda leaf, value: leaf.at[seat].set(value), state, new)


@functools.partial(programs.jit, static_argnames="turns", donate_argnames="cache")
def decode(
    weights: Weights, cache: Cache, progress: Progress, search: Search, stop: jax.Array, *, turns: int | None
) -> tuple[Cache, Progress]:
    """Picks tokens until step `stop`, or until every row has ended; in a queue, until one prompt has done either."""
    loop, cache = Loop.around(weights.model(), cache, progress, search, stop)
    cache, progress = loop.repeat(loop.step, (cache, progress), turns)
    return loop.whole(cache), loop.readable(progress)
