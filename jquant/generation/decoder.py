"""One model's part in a request, and the filling of its cache from the host."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant import specs
from jquant.cache import Cache
from jquant.generation import buckets, steps
from jquant.generation.contexts import Contexts
from jquant.generation.history import NO_TOKEN
from jquant.generation.steps import Weights
from jquant.models import Output
from jquant.models.io import StackInputs
from jquant_kernels import BackendName


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoder:
    """Attributes:
    source: the encoder's input or output, if the model has an encoder.
    spans_processes: whether other processes must make exactly the same calls.
    """

    weights: Weights
    spec: specs.ModelSpec
    backend: BackendName
    contexts: Contexts
    source: StackInputs | Output | None
    cache_dtype: str | None
    spans_processes: bool

    def empty_cache(self, batch: int, capacity: int, *, is_traced: bool = False) -> Cache:
        """Runs the encoder, if there is one. Text is padded to a few lengths, and its keys to fewer still."""
        source, encoder = self.source, self.spec.encoder
        is_bucketed = encoder is not None and isinstance(encoder.frontend, specs.Tokens) and not is_traced
        if isinstance(source, StackInputs):
            source = steps.encode(self.weights, _bucketed(source) if is_bucketed else source)
        length = source.attention_mask.shape[1] if source is not None and is_bucketed else None
        return steps.empty_cache(
            self.weights,
            source,
            batch=batch,
            capacity=capacity,
            memory_capacity=length and buckets.cache_capacity(length, batch),
            dtype=self.cache_dtype,
        )

    def prefill(self, cache: Cache, tokens: Any, lengths: Any, start: int = 0) -> Cache:
        """Writes `tokens` `[B, T]` from column `start` on, but for the last of each whole sequence of `lengths`."""
        stop = min(int(lengths.max()) - 1, tokens.shape[1])
        size = buckets.prefill_chunk(stop - start, len(tokens), self.backend)
        tokens = np.pad(tokens, ((0, 0), (0, size)), constant_values=NO_TOKEN)
        for first in range(start, stop, size):
            cache = steps.prefill(self.weights, cache, tokens[:, first : first + size], np.int32(first), lengths)
            # Queued calls would run on after an interrupt.
            cache.lengths.block_until_ready()
        return cache


def placed[Tree](tree: Tree, cache: Cache) -> Tree:
    """Whole on the cache's devices: arrays from the host and results of a program would each get their own program."""
    where = cache.lengths.sharding if cache.lengths.committed else None
    if not isinstance(where, jax.NamedSharding):
        return jax.device_put(tree, where)
    whole = jax.NamedSharding(where.mesh, jax.P())

    def put(node: Any) -> Any:
        if isinstance(node, Weights):
            return node
        # JAX sends a key to the devices of other processes only as plain numbers.
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(put(jax.random.key_data(node)), impl=jax.random.key_impl(node))
        return jax.device_put(node, whole)

    return jax.tree.map(put, tree, is_leaf=lambda node: isinstance(node, Weights))


def _bucketed(source: Any) -> StackInputs:
    width = source.ids.shape[1]
    mask = np.ones(source.ids.shape, bool) if source.mask is None else source.mask
    ids, mask = jax.tree.map(
        lambda rows: np.pad(rows, ((0, 0), (0, buckets.source_length(width) - width))), (source.ids, mask)
    )
    return StackInputs(ids=ids, mask=mask)
