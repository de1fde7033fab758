"""Feed-forward layers: plain, gated, and mixtures of experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Dense, ExpertDense, add_to, apply_to_needed
from jquant_kernels import Nonlinearity, feed_forward, reference


def activate(activation: specs.Activation, x: jax.Array, *, gated: bool = False) -> jax.Array:
    """The activation in float32, which XLA fuses with its neighbours."""
    return reference.activate(x, Nonlinearity(activation, gated))


class FeedForward(nnx.Module):
    def __init__(self, spec: specs.FeedForward, width: int) -> None:
        self.spec = spec
        self.up = Dense(width, (spec.hidden,) * (2 if spec.gated else 1), use_bias=spec.bias)
        self.down = Dense(spec.hidden, width, use_bias=spec.bias)

    def __call__(self, x: jax.Array, context: Context, residual: jax.Array | None = None) -> jax.Array:
        nonlinearity = Nonlinearity(self.spec.activation, self.spec.gated)
        if self.spec.exceeds_float16 and x.dtype == jnp.float16:
            return self.down.finish(reference.activate(self.up(x), nonlinearity).astype(jnp.bfloat16), residual)
        if self._is_plain() and (up := self.up.fusable_weight()) and (down := self.down.fusable_weight()):
            biases = {"up_bias": self.up.stored_bias(), "down_bias": self.down.stored_bias()}
            return feed_forward(x, up, down, nonlinearity, residual=residual, needed=context.needed, **biases)
        return self.down.finish(
            apply_to_needed(self.up, x, context.needed), residual, nonlinearity, needed=context.needed
        )

    def _is_plain(self) -> bool:
        """A caller may have put a layer of their own in either place, such as one that adds a low-rank update."""
        return all(type(layer) is Dense and layer.activations == "auto" for layer in (self.up, self.down))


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
        options = {}
        # A caller may have put a layer of their own in either place.
        if context.needed is not None and type(self.up) is type(self.down) is ExpertDense:
            options["needed"] = jnp.broadcast_to(context.needed[..., None], chosen.shape)
        hidden = activate(self.spec.activation, self.up(copies, chosen, **options), gated=True).astype(x.dtype)
        return add_to(residual, self.down(hidden, chosen, shares, **options))
