"""Feed-forward layers: plain, gated, and mixtures of experts."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Dense, ExpertDense

_ACTIVATIONS: dict[specs.Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activate(activation: specs.Activation, x: jax.Array, *, gated: bool = False) -> jax.Array:
    """The activation in float32. If `gated`, that of the first half of `x`, times the second half."""
    x = x.astype(jnp.float32)
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, linear = jnp.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * linear


class FeedForward(nnx.Module):
    def __init__(self, spec: specs.FeedForward, width: int) -> None:
        self.spec = spec
        self.up = Dense(width, (spec.hidden,) * (2 if spec.gated else 1), use_bias=spec.bias)
        self.down = Dense(spec.hidden, width, use_bias=spec.bias)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        hidden = activate(self.spec.activation, self.up(x), gated=self.spec.gated)
        return self.down(
            hidden.astype(jnp.bfloat16 if self.spec.exceeds_float16 and x.dtype == jnp.float16 else x.dtype)
        )


class Experts(nnx.Module):
    def __init__(self, spec: specs.Experts, width: int) -> None:
        self.spec = spec
        # The router is tiny, and an error in it changes which experts run.
        self.router = Dense(width, spec.count, use_bias=False, role=None)
        self.up = ExpertDense(spec.count, width, (spec.hidden, spec.hidden))
        self.down = ExpertDense(spec.count, spec.hidden, (width,))

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(self.router(x.astype(jnp.float32))), self.spec.top_k)
        if self.spec.renormalize:
            shares /= shares.sum(-1, keepdims=True)
        copies = jnp.broadcast_to(x[..., None, :], (*chosen.shape, x.shape[-1]))
        hidden = activate(self.spec.activation, self.up(copies, chosen), gated=True).astype(x.dtype)
        return self.down(hidden, chosen, shares)
