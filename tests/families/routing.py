"""Makes two models choose the same experts. Any rounding can tip a near tie, which changes a token altogether."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jquant.nn.feed_forward import Experts


class _Router(nnx.Module):
    """Records a router's scores, and deals them out in the order of those that it is `led_by`."""

    def __init__(self, router, record, led_by):
        self.router, self.record = router, record
        self.ranks = None if led_by is None else nnx.Param(led_by.argsort().argsort())

    def __call__(self, x):
        scores = self.router(x)
        jax.debug.callback(self.record, scores)
        return scores if self.ranks is None else jnp.take_along_axis(scores.sort(), self.ranks[...], axis=-1)


def run(model, inputs, led_by=None):
    """The output, and each router's own scores `[routers, B, T, experts]`. Compare those too: leading hides them."""
    mixtures, scores = [node for _, node in nnx.iter_graph(model) if isinstance(node, Experts)], {}
    for index, mixture in enumerate(mixtures):
        order = None if led_by is None else led_by[index]
        mixture.router = _Router(mixture.router, lambda seen, index=index: scores.update({index: seen}), order)
    output = jax.block_until_ready(model(**inputs))
    jax.effects_barrier()
    return output, np.array([scores[index] for index in range(len(mixtures))])
