"""The layers that hold matrices, float or quantized."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jquant_kernels
from jquant.nn.layer import Layer, Role
from jquant.nn.rounding import kernel_activations, rounded, row_scale
from jquant.nn.weights import Composite, Part, Weight, parts_of
from jquant_kernels import Activations, Nonlinearity, QArray, reference


class Matrix(Layer):
    """A layer that multiplies by its weight.

    Attributes:
        activations: how a quantized product treats its input; see `matmul`.
        sections: the widths of the projections that are fused along the output axis.
        observer: sees each input, and its experts if there are any. Calibration sets it on traced copies.
    """

    observer: Callable[[jax.Array, jax.Array | None], None] | None = None

    def __init__(
        self, shape: tuple[int, ...], *, use_bias: bool = False, role: Role | None, sections: tuple[int, ...] = ()
    ) -> None:
        super().__init__(shape, use_bias=use_bias, role=role)
        self.activations: Activations = "auto"
        self.sections = sections

    def activations_of(self, part: Part) -> Activations:
        """What the kernel does with a part's input. One that is already on a grid is never rounded to another."""
        return self.activations if part.inputs is None else kernel_activations(part.inputs) or "float"

    def _multiply(self, x: jax.Array) -> jax.Array:
        if self.observer:
            self.observer(x, None)
        if self.placement is not None:
            return self.placement.multiply(self, x)
        return self.product(self.stored_weight(), self.stored_bias(), x)

    def product(self, weight: Weight, bias: jax.Array | None, x: jax.Array, *routing: jax.Array) -> jax.Array:
        """The layer's result with this weight, which may be one device's shard of it."""
        if not isinstance(weight, Composite):
            return self._product(x, Part(weight), bias, transposed=self.weight_name != "kernel")
        ends = list(itertools.accumulate(part.rows for part in weight.parts))
        biases = [None] * len(ends) if bias is None else jnp.split(bias, ends[:-1])
        return jnp.concatenate([self._product(x, *pair) for pair in zip(weight.parts, biases, strict=True)], -1)

    def _product(self, x: jax.Array, part: Part, bias: jax.Array | None, *, transposed: bool = True) -> jax.Array:
        on_grid, mode = rounded(x, part.inputs), self.activations_of(part)
        if isinstance(part.weight, QArray):
            scale = None if part.inputs is None or mode == "float" else row_scale(x, part.inputs)
            y = jquant_kernels.matmul(on_grid, part.weight, bias, activations=mode, input_scale=scale)
        else:
            y = jquant_kernels.float_matmul(on_grid, part.weight, transposed=transposed, backend=self.backend)
            y = y if bias is None else (y + bias).astype(y.dtype)
        return rounded(y, part.outputs)


class Dense(Matrix):
    """`x @ kernel + bias` in `dtype`, or else in that of `x`, like `nnx.Linear`.

    `kernel` is a float `[in, out]` array or a `QArray`, which has a row for each output, or a `Composite`.
    Without `rngs` the layer holds placeholders until `assign` fills it.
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

    def fusable_weight(self) -> QArray | None:
        """The weight, if a quantized product is all that this layer does."""
        weight, is_plain = self.stored_weight(), self.observer is None and self.placement is None and self.dtype is None
        return weight if is_plain and isinstance(weight, QArray) else None

    def finish(
        self,
        x: jax.Array,
        residual: jax.Array | None,
        nonlinearity: Nonlinearity | None = None,
        *,
        needed: jax.Array | None = None,
    ) -> jax.Array:
        """`residual + self(nonlinearity(x))`, leaving out what is None, in one kernel if it can.

        Rows that are not `needed` may come out as zeros.
        """
        if (weight := self.fusable_weight()) is not None:
            options = {"nonlinearity": nonlinearity, "residual": residual, "activations": self.activations}
            return jquant_kernels.fused_matmul(x, weight, self.stored_bias(), needed=needed, **options)
        if nonlinearity is not None:
            x = jquant_kernels.activate(x, nonlinearity, dtype=x.dtype, backend=self.backend)
        return add_to(residual, self(x))


def apply_to_needed(layer: Callable[[jax.Array], jax.Array], x: jax.Array, needed: jax.Array | None) -> jax.Array:
    """`layer(x)` in the `needed` rows. A caller may have put a layer of their own in place of a `Dense`."""
    return layer.finish(x, None, needed=needed) if type(layer) is Dense and needed is not None else layer(x)


def add_to(residual: jax.Array | None, y: jax.Array) -> jax.Array:
    return y if residual is None else residual + y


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
        return self.rows(self.stored_weight(), ids) if self.placement is None else self.placement.look_up(self, ids)

    def rows(self, weight: Weight, ids: jax.Array) -> jax.Array:
        # Roundings on a table are those of the head that is tied to it.
        table = parts_of(weight)[0].weight
        if isinstance(table, QArray):
            return jquant_kernels.lookup(table, ids, self.dtype)
        return jquant_kernels.take(table, jnp.asarray(ids), self.dtype, backend=self.backend)

    def attend(self, query: jax.Array) -> jax.Array:
        """`query @ embedding.T`: the table as a tied output head."""
        return self._multiply(query)


class ExpertDense(Matrix):
    """A matrix for each expert, `[experts, out, in]`."""

    def __init__(self, experts: int, in_features: int, sections: tuple[int, ...]) -> None:
        super().__init__((experts, sum(sections), in_features), role="dense", sections=sections * experts)

    def __call__(
        self, x: jax.Array, experts: jax.Array, shares: jax.Array | None = None, *, needed: jax.Array | None = None
    ) -> jax.Array:
        """With `shares`, the weighted sum over the last axis of `experts`, which is less for devices to exchange.

        `needed` is like `experts`. The rows that it leaves out may come out as zeros.
        """
        if self.observer:
            self.observer(x, experts)
        routing = (experts,) if shares is None else (experts, shares)
        if self.placement is not None:
            return self.placement.multiply(self, x, *routing)
        return self.product(self.stored_weight(), None, x, *routing, needed=needed)

    def product(
        self, weight: Weight, bias: jax.Array | None, x: jax.Array, *routing: jax.Array, needed: jax.Array | None = None
    ) -> jax.Array:
        (experts, *shares), results = routing, []
        for part in parts_of(weight):
            inputs, outputs = jax.tree.map(lambda leaf: leaf[experts], (part.inputs, part.outputs))
            activations = self.activations if inputs is None else "float"
            y = jquant_kernels.expert_matmul(
                rounded(x, inputs), part.weight, experts, activations=activations, backend=self.backend, needed=needed
            )
            results.append(rounded(y, outputs))
        y = jnp.concatenate(results, -1)
        if not shares:
            return y
        # XLA's CPU reduction along an inner axis takes as long as the products.
        return reference.add_slices(y * shares[0][..., None], axis=-2)
