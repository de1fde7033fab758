import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jquant_kernels
from jquant import specs
from jquant.nn.layer import Layer
from jquant.nn.rounding import rounded
from jquant.nn.weights import parts_of
from jquant_kernels import Normalization, reference


class Norm(Layer):
    """Layer or RMS normalization of the last axis, computed in float32."""

    weight_name = "scale"

    def __init__(self, spec: specs.Norm, width: int) -> None:
        self.epsilon = spec.epsilon
        self.centered = isinstance(spec, specs.LayerNorm)
        super().__init__((width,), use_bias=isinstance(spec, specs.LayerNorm) and spec.bias)

    def __call__(
        self, x: jax.Array, axis: int = -1, where: jax.Array | None = None, dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        """Statistics run along `axis`, over the elements that `where` selects."""
        (part,) = parts_of(self.stored_weight())
        norm = Normalization(
            scale=self.float_weight(), bias=self.stored_bias(), epsilon=self.epsilon, centered=self.centered
        )
        if axis == -1 and where is None:
            y = jquant_kernels.normalize(
                x, norm, dtype=dtype if part.outputs is None else jnp.float32, backend=self.backend
            )
        else:
            y = reference.normalize(x, norm, axis, where)
        return rounded(y, part.outputs).astype(dtype)


def optional_norm(spec: specs.Norm | None, width: int) -> Norm | None:
    return None if spec is None else Norm(spec, width)


def normalize(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)


def normalize_into(dtype: DTypeLike, norm: Norm | None, x: jax.Array) -> jax.Array:
    """In one kernel, unless a caller has put a layer of their own in place of the `Norm`."""
    return norm(x, dtype=dtype) if type(norm) is Norm else normalize(norm, x).astype(dtype)
