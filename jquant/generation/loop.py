"""The inside of the compiled decode loop."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cache import Cache
from jquant.generation import buckets
from jquant.generation.search import Progress, Search
from jquant.models import Transformer
from jquant.models.io import StackInputs
from jquant_kernels import KeyValues


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Loop:
    """What stays the same from turn to turn. In a queue, `search`, `stop` and the progress have an axis of seats.

    Attributes:
        memory: that of the cache, since the loop carries only what it changes.
        began: which seats were active at first. If given, the loop ends as soon as one of them is not.
    """

    model: Transformer
    memory: dict[str, KeyValues]
    search: Search
    stop: jax.Array
    began: jax.Array | None = None

    @classmethod
    def around(
        cls, model: Transformer, cache: Cache, progress: Progress, search: Search, stop: jax.Array
    ) -> tuple["Loop", Cache]:
        """Also returns the part of the cache that the loop carries."""
        loop = cls(model=model, memory=cache.memory, search=search, stop=stop)
        return dataclasses.replace(loop, began=loop.active(progress).any(-1)), dataclasses.replace(cache, memory={})

    def whole(self, cache: Cache) -> Cache:
        return dataclasses.replace(cache, memory=self.memory)

    def readable(self, progress: Progress) -> Progress:
        """Whole on every device of a mesh. XLA would split it like the cache, and then no process could read it."""
        mesh = self.model.mesh
        return progress if mesh is None else lax.with_sharding_constraint(progress, jax.NamedSharding(mesh, jax.P()))

    def active(self, progress: Progress) -> jax.Array:
        return (progress.history.step < self.stop)[..., None] & ~progress.finished

    def goes_on(self, progress: Progress) -> jax.Array:
        seats = self.active(progress).any(-1)
        return seats.any() if self.began is None else seats.any() & (seats == self.began).all()

    def repeat[Caches](
        self,
        turn: Callable[[tuple[Caches, Progress]], tuple[Caches, Progress]],
        state: tuple[Caches, Progress],
        turns: int | None,
        most: jax.Array | int = 2**31 - 1,
    ) -> tuple[Caches, Progress]:
        """Takes turns while the loop goes on, but at `most` so many.

        With `turns` it takes exactly so many, idling once it is done: on a GPU, a loop of unknown length waits for the
        host on every turn.
        """
        if turns is not None:
            return lax.fori_loop(0, turns, lambda _, state: turn(state), state)
        return lax.while_loop(
            lambda counted: (counted[0] < most) & self.goes_on(counted[1][1]),
            lambda counted: (counted[0] + 1, turn(counted[1])),
            (0, state),
        )[1]

    def run(self, cache: Cache, ids: jax.Array, mask: jax.Array, logits_to_keep: int = 0) -> tuple[jax.Array, Cache]:
        output = self.model.run(StackInputs(ids=ids, mask=mask), cache=self.whole(cache), logits_to_keep=logits_to_keep)
        assert output.logits is not None and output.past_key_values is not None
        return output.logits, dataclasses.replace(output.past_key_values, memory={})

    def advance(self, progress: Progress, logits: jax.Array, active: jax.Array) -> tuple[Progress, jax.Array | None]:
        """`Search.advance`, for each seat by itself if there are seats."""
        if active.ndim == 1:
            return self.search.advance(progress, logits, active)
        seats, copies = active.shape
        advance = jax.vmap(type(self.search).advance)
        progress, sources = advance(self.search, progress, logits.reshape(seats, copies, -1), active)
        return progress, None if sources is None else (sources + copies * jnp.arange(seats)[:, None]).ravel()

    def step(self, state: tuple[Cache, Progress]) -> tuple[Cache, Progress]:
        cache, progress = state
        history, active = progress.history.rows, self.active(progress)
        logits, cache = self.run(cache, history.last(1), active.reshape(-1, 1))
        progress, sources = self.advance(progress, logits[:, 0], active)
        if sources is None:
            return cache, progress
        if buckets.is_accelerator(self.model.backend):
            return cache.reordered(sources), progress
        # Equal tokens have equal keys, so a row needs only what follows the tokens that it shares with its source.
        differs = history.tokens != history.tokens[sources]
        return cache.forked(sources, jnp.where(differs.any(1), differs.argmax(1), cache.capacity)), progress
