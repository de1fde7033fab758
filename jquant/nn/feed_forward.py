"""Feed-forward layers: plain, gated, and mixtures of experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Dense, ExpertDense, add_to
from jquant_kernels import Nonlinearity, reference


def activate(activation: specs.Activation, x: jax.Array, *, gated: bool = False) -> jax.Array:
    """The activation in float32, which XLA fuses with its neighbours."""
    return reference.activate(x, Nonlinearity(activation, gated))


class FeedForward(nnx.Module):
    def __init__(self, spec: specs.FeedForward, width: int) -> None:
        self.spec = spec
        self.up = Dense(width, (spec.hidden,) * (2 if spec.gated else 1), use_bias=spec.bias)
        self.down = Dense(spec.hidden, width, use_bias=spec.bias)

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        hidden = self.up(x)
        if self.spec.exceeds_float16 and x.dtype == jnp.float16:
            hidden = activate(self.spec.activation, hidden, gated=self.spec.gated)
            return self.down.finish(hidden.astype(jnp.bfloat16), residual)
        return self.down.finish(hidden, residual, Nonlinearity(self.spec.activation, self.spec.gated))


class Experts(nnx.Module):
    def __init__(self, spec: specs.Experts, width: int) -> None:
        self.spec = spec
        # The router is tiny, and an error in it changes which experts run.
        self.router = Dense(width, spec.count, use_bias=False, role=None)
        self.up = ExpertDense(spec.count, width, (spec.hidden, spec.hidden))
        self.down = ExpertDense(spec.count, spec.hidden, (width,))

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        shares, chosen = jax.lax.top_k(jax.nn.softmax(self.router(x.astype(jnp.float32))), self.spec.top_k)
        if self.spec.renormalize:
            shares /= shares.sum(-1, keepdims=True)
        copies = jnp.broadcast_to(x[..., None, :], (*chosen.shape, x.shape[-1]))
        hidden = activate(self.spec.activation, self.up(copies, chosen), gated=True).astype(x.dtype)
        return add_to(residual, self.down(hidden, chosen, shares))
