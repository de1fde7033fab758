"""The layers that hold matrices, float or quantized."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jquant_kernels
from jquant.nn.layer import Layer, Role
from jquant_kernels import Activations, QArray


class Matrix(Layer):
    """A layer that multiplies by its weight.

    Attributes:
        activations: how a quantized product treats its input; see `matmul`.
        sections: the widths of the projections that are fused along the output axis.
    """

    def __init__(
        self, shape: tuple[int, ...], *, use_bias: bool = False, role: Role | None, sections: tuple[int, ...] = ()
    ) -> None:
        super().__init__(shape, use_bias=use_bias, role=role)
        self.activations: Activations = "auto"
        self.sections = sections

    def _multiply(self, x: jax.Array) -> jax.Array:
        weight = self.stored_weight()
        if isinstance(weight, QArray):
            return jquant_kernels.matmul(x, weight, self.stored_bias(), activations=self.activations)
        y = jquant_kernels.float_matmul(x, weight, transposed=self.weight_name != "kernel", backend=self.backend)
        return self.add_bias(y).astype(y.dtype)


class Dense(Matrix):
    """`x @ kernel + bias` in `dtype`, or else in that of `x`, like `nnx.Linear`.

    `kernel` is a float `[in, out]` array or a `QArray`, which has a row for each output. Without `rngs` the layer
    holds placeholders until `assign` fills it.
    """

    weight_name = "kernel"

    def __init__(
        self,
        in_features: int,
        out_features: int | tuple[int, ...],
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        role: Role | None = "dense",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        sections = out_features if isinstance(out_features, tuple) else (out_features,)
        self.in_features, self.out_features = in_features, sum(sections)
        self.dtype = None if dtype is None else jnp.dtype(dtype)
        super().__init__((self.out_features, in_features), use_bias=use_bias, role=role, sections=sections)
        if rngs is not None:
            self.kernel: nnx.Param[jax.Array] = nnx.Param(
                nnx.initializers.lecun_normal()(rngs.params(), (in_features, self.out_features))
            )
            if use_bias:
                self.bias = nnx.Param(jnp.zeros(self.out_features))

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._multiply(x if self.dtype is None else x.astype(self.dtype))


class Embed(Matrix):
    """A table `[num_embeddings, features]`, like `nnx.Embed`. An id outside the table gives a row of NaN."""

    weight_name = "embedding"

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        dtype: DTypeLike = jnp.float32,
        role: Role | None = "embedding",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_embeddings, self.features, self.dtype = num_embeddings, features, jnp.dtype(dtype)
        super().__init__((num_embeddings, features), role=role)
        if rngs is not None:
            self.embedding: nnx.Param[jax.Array] = nnx.Param(
                jax.random.normal(rngs.params(), self.weight_shape) * features**-0.5
            )

    def __call__(self, ids: jax.Array) -> jax.Array:
        table = self.stored_weight()
        if isinstance(table, QArray):
            return jquant_kernels.lookup(table, ids, self.dtype)
        return table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(self.dtype)

    def attend(self, query: jax.Array) -> jax.Array:
        """`query @ embedding.T`: the table as a tied output head."""
        return self._multiply(query)


class ExpertDense(Matrix):
    """A matrix for each expert, `[experts, out, in]`."""

    def __init__(self, experts: int, in_features: int, sections: tuple[int, ...]) -> None:
        super().__init__((experts, sum(sections), in_features), role="dense", sections=sections * experts)

    def __call__(self, x: jax.Array, experts: jax.Array) -> jax.Array:
        return jquant_kernels.expert_matmul(x, self.stored_weight(), experts, activations=self.activations)
