import jax
import jax.numpy as jnp
from jax import lax

from jquant import specs
from jquant.nn.layer import Layer


class Norm(Layer):
    """Layer or RMS normalization of the last axis, computed and returned in float32."""

    weight_name = "scale"

    def __init__(self, spec: specs.Norm, width: int) -> None:
        self.epsilon = spec.epsilon
        self.centered = isinstance(spec, specs.LayerNorm)
        super().__init__((width,), use_bias=isinstance(spec, specs.LayerNorm) and spec.bias)

    def __call__(self, x: jax.Array, axis: int = -1, where: jax.Array | None = None) -> jax.Array:
        """Statistics run along `axis`, over the elements that `where` selects."""
        x = x.astype(jnp.float32)
        if self.centered:
            x -= x.mean(axis, keepdims=True, where=where)
        x *= lax.rsqrt(jnp.square(x).mean(axis, keepdims=True, where=where) + self.epsilon)
        return self.add_bias(x * self.float_weight())


def optional_norm(spec: specs.Norm | None, width: int) -> Norm | None:
    return None if spec is None else Norm(spec, width)


def normalize(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
