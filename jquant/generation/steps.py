"""The compiled programs of generation: running the encoder, making and filling the cache, and the decode loop."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cache import Cache
from jquant.generation import buckets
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


@jax.jit
def encode(weights: Weights, source: StackInputs) -> Output:
    model = weights.model()
    assert model.encoder is not None
    return model.encoder(source, model.embedding, model.dtype, model.backend)


@functools.partial(jax.jit, static_argnames=("batch", "capacity", "memory_capacity", "dtype"))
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


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(weights: Weights, cache: Cache, ids: jax.Array, start: jax.Array, lengths: jax.Array) -> Cache:
    """Writes `ids` `[B, T]`, the tokens from slot `start` on of sequences of `lengths`, to the cache.

    Each sequence's last token is left to the decode loop, so no logits are needed here.
    """
    cache = dataclasses.replace(cache, lengths=jnp.minimum(start, lengths - 1))
    mask = start + jnp.arange(ids.shape[1]) < lengths[:, None] - 1
    filled = weights.model().run(StackInputs(ids=ids, mask=mask, lengths=lengths), cache=cache).past_key_values
    assert filled is not None
    return filled


@functools.partial(jax.jit, static_argnames="copies")
def repeat(cache: Cache, copies: int) -> Cache:
    return cache.repeated(copies)


@functools.partial(jax.jit, static_argnames="capacity")
def grow(cache: Cache, progress: Progress, capacity: int) -> tuple[Cache, Progress]:
    return cache.grown(capacity), progress.grown(capacity)


@functools.partial(jax.jit, static_argnames="turns", donate_argnames="cache")
def decode(
    weights: Weights, cache: Cache, progress: Progress, search: Search, stop: jax.Array, *, turns: int | None
) -> tuple[Cache, Progress]:
    """Picks tokens until step `stop`, or until every row has ended.

    With `turns` the loop runs exactly so often, idling once it is done: on a GPU, a loop of unknown length waits for
    the host on every turn.
    """
    model = weights.model()
    # The loop carries only what it changes.
    memory, cache = cache.memory, dataclasses.replace(cache, memory={})

    def active_rows(progress: Progress) -> jax.Array:
        return (progress.history.step < stop) & ~progress.finished

    def turn(state: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        cache, progress = state
        history, active = progress.history, active_rows(progress)
        inputs = StackInputs(ids=history.last(1), mask=active[:, None])
        output = model.run(inputs, cache=dataclasses.replace(cache, memory=memory))
        assert output.logits is not None and output.past_key_values is not None
        cache = dataclasses.replace(output.past_key_values, memory={})
        progress, sources = search.advance(progress, output.logits[:, 0], active)
        if sources is None:
            return cache, progress
        if buckets.is_accelerator(model.backend):
            return cache.reordered(sources), progress
        # Equal tokens have equal keys, so a row needs only what follows the tokens that it shares with its source.
        differs = history.tokens != history.tokens[sources]
        return cache.forked(sources, jnp.where(differs.any(1), differs.argmax(1), cache.capacity)), progress

    if turns is None:
        cache, progress = lax.while_loop(lambda state: active_rows(state[1]).any(), turn, (cache, progress))
    else:
        cache, progress = lax.fori_loop(0, turns, lambda _, state: turn(state), (cache, progress))
    return dataclasses.replace(cache, memory=memory), progress
