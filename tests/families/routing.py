"""Makes two models choose the same experts. Any rounding can tip a near tie, which changes a token altogether."""

import jax
import jax.numpy as jnp
from flax import nnx

from jquant.nn.feed_forward import Experts


class _Recorded(nnx.Module):
    def __init__(self, router, record):
        self.router, self.record = router, record

    def __call__(self, x):
        scores = self.router(x)
        jax.debug.callback(self.record, scores.argsort().argsort())
        return scores


class _Reordered(nnx.Module):
    """The router's own scores, dealt out in the given order."""

    def __init__(self, router, ranks):
        self.router, self.ranks = router, nnx.Param(ranks)

    def __call__(self, x):
        return jnp.take_along_axis(self.router(x).sort(), self.ranks[...], axis=-1)


def _mixtures(model):
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, Experts)]


def ranks_of(model, inputs):
    """For each mixture of experts, how each token ranks them."""
    model, ranks = nnx.clone(model), {}
    for index, mixture in enumerate(_mixtures(model)):
        mixture.router = _Recorded(mixture.router, lambda seen, index=index: ranks.update({index: seen}))
    if _mixtures(model):
        jax.block_until_ready(model(**inputs))
        jax.effects_barrier()
    return ranks


def routed_by(ranks, model):
    for index, mixture in enumerate(_mixtures(model)):
        mixture.router = _Reordered(mixture.router, ranks[index])
    return model
