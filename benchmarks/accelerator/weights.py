"""Random weights and models, made on the device by repeating a small packed block."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jquant_kernels
from jquant import specs
from jquant.models import Transformer
from jquant.nn.dense import Matrix
from jquant.nn.layer import QParam, layers
from jquant.quantization import Recipe, Scheme
from jquant_kernels import BackendName, QArray
from jquant_kernels.samples import OUTPUT_PERIOD, abstract_weight, random_block, random_values, repeated

DTYPE = jnp.dtype(jnp.bfloat16)
# Enough blocks to a turn of the timing loop that its own few launches do not count.
ROTATED_BYTES = 1 << 30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    width: int
    hidden: int
    num_heads: int
    num_kv_heads: int
    num_layers: int
    vocabulary: int
    experts: int = 0
    chosen_experts: int = 0

    @property
    def head_dim(self) -> int:
        return self.width // self.num_heads

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The four fused matrices of a block."""
        qkv = self.width + 2 * self.num_kv_heads * self.head_dim
        return [(qkv, self.width), (self.width, self.width), (2 * self.hidden, self.width), (self.width, self.hidden)]

    @property
    def spec(self) -> specs.ModelSpec:
        norm = specs.RMSNorm(epsilon=1e-5)
        frequencies = tuple(500_000.0 ** (-index / self.head_dim) for index in range(0, self.head_dim, 2))
        attention = specs.SelfAttention(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            causal=True,
            qkv_bias=False,
            output_bias=False,
            position=specs.Rotary(frequencies=frequencies),
        )
        feed_forward: specs.Body = specs.FeedForward(hidden=self.hidden, activation="silu", gated=True, bias=False)
        if self.experts:
            feed_forward = specs.Experts(
                count=self.experts, top_k=self.chosen_experts, hidden=self.hidden, activation="silu", renormalize=True
            )
        blocks = (specs.pre_norm(norm, attention=attention, feed_forward=feed_forward),) * self.num_layers
        return specs.ModelSpec(
            vocabulary=specs.Vocabulary(size=self.vocabulary, width=self.width),
            decoder=specs.StackSpec(width=self.width, frontend=specs.Tokens(), blocks=blocks, final_norm=norm),
            head=specs.LanguageHead(tied=False),
        )


def random_matrix(shape: tuple[int, ...], recipe: Recipe | None, backend: BackendName) -> Any:
    """A packed `[N, K]` matrix; without a recipe, bfloat16 `[K, N]` as `Dense` holds it."""
    if recipe is None:
        return _random_floats(shape[::-1], shape[-1] ** -0.5)
    like = abstract_weight(
        shape, recipe.format, functools.partial(jquant_kernels.pack, backend=backend), recipe.scale_dtype
    )
    return repeated(_packed_block(shape, recipe, backend), like)


def random_model(spec: specs.ModelSpec, scheme: Scheme, backend: BackendName) -> Transformer:
    """Under `jax.eval_shape` it takes no memory."""
    model = Transformer(spec, dtype=DTYPE, backend=backend)
    recipes = scheme.recipes(model)
    for path, layer in layers(model):
        layer.backend, shape = backend, layer.stored_weight().shape
        if isinstance(layer, Matrix) and (recipe := recipes.get(path)):
            layer.activations = recipe.activations
            setattr(layer, layer.weight_name, QParam(random_matrix(layer.weight_shape, recipe, backend)))
        else:
            weight = jnp.ones(shape) if len(shape) == 1 else _random_floats(shape, layer.weight_shape[-1] ** -0.5)
            setattr(layer, layer.weight_name, nnx.Param(weight))
        if layer.bias is not None:
            layer.bias = nnx.Param(jnp.zeros(layer.weight_shape[:1]))
    return model


@functools.cache
def _packed_block(shape: tuple[int, ...], recipe: Recipe, backend: BackendName) -> QArray:
    table = None if recipe.table is None else np.array(recipe.table, np.float32)
    block = random_block(abstract_weight(shape, recipe.format, None, recipe.scale_dtype), whole_table=True)
    if table is not None:
        # Kernels are faster with some tables than with others, so it must be the recipe's own.
        block = dataclasses.replace(block, table=table, scale=block.scale * np.float16(127 / np.abs(table).max()))
    return jquant_kernels.pack(block, backend)


def _random_floats(shape: tuple[int, ...], spread: float) -> jax.Array:
    block = spread * random_values(tuple(min(size, OUTPUT_PERIOD) for size in shape), np.float32)
    return repeated(block.astype(DTYPE), jax.ShapeDtypeStruct(shape, DTYPE))
