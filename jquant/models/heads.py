"""Heads turn the last hidden state into what a task needs. Logits are float32."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.models.io import Output
from jquant.nn.dense import Dense, Embed
from jquant.nn.feed_forward import activate
from jquant.nn.layer import Layer
from jquant.nn.norm import normalize, optional_norm
from jquant.nn.placement import on_mesh


class Transform(nnx.Module):
    def __init__(self, spec: specs.Transform, width: int) -> None:
        self.activation = spec.activation
        self.dense = Dense(width, spec.width, use_bias=spec.bias)
        self.norm = optional_norm(spec.norm, spec.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize(self.norm, activate(self.activation, self.dense(x))).astype(x.dtype)


class Offsets(Layer):
    """The bias of a tied head, which has no matrix of its own."""

    weight_name = "values"


class LanguageHead(nnx.Module):
    def __init__(self, spec: specs.LanguageHead, width: int, vocabulary: specs.Vocabulary) -> None:
        self.spec = spec
        self.transform = None if spec.transform is None else Transform(spec.transform, width)
        self.output = None if spec.tied else Dense(vocabulary.width, vocabulary.size, use_bias=spec.bias, role="head")
        self.offsets = Offsets((vocabulary.size,)) if spec.bias and spec.tied else None

    @on_mesh
    def __call__(self, x: jax.Array, embedding: Embed) -> jax.Array:
        spec = self.spec
        x = x if self.transform is None else self.transform(x)
        x = x if spec.input_scale == 1 else x * spec.input_scale
        logits = (embedding.attend(x) if self.output is None else self.output(x)).astype(jnp.float32)
        logits = logits if self.offsets is None else logits + self.offsets.float_weight()
        return logits if spec.soft_cap is None else spec.soft_cap * jnp.tanh(logits / spec.soft_cap)


class Classifier(nnx.Module):
    """Its output layer stays float: it is tiny, and every result passes through it."""

    def __init__(self, num_labels: int, transform: specs.Transform | None, width: int) -> None:
        self.transform = None if transform is None else Transform(transform, width)
        self.output = Dense(width if transform is None else transform.width, num_labels, role=None)

    @on_mesh
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output((x if self.transform is None else self.transform(x)).astype(jnp.float32))


class Pooler(nnx.Module):
    def __init__(self, spec: specs.Pooler, width: int) -> None:
        self.transform = Transform(spec.transform, width)

    @on_mesh
    def __call__(self, x: jax.Array) -> jax.Array:
        return self.transform(x)


Head = LanguageHead | Classifier | Pooler


def build_head(spec: specs.Head, width: int, vocabulary: specs.Vocabulary | None) -> Head:
    match spec:
        case specs.LanguageHead():
            assert vocabulary is not None
            return LanguageHead(spec, width, vocabulary)
        case specs.Classifier():
            return Classifier(spec.num_labels, spec.transform, width)
        case specs.Spans():
            return Classifier(2, None, width)
        case specs.Pooler():
            return Pooler(spec, width)


def apply_head(
    spec: specs.Head, head: Head, output: Output, embedding: Embed | None, ids: jax.Array | None, logits_to_keep: int
) -> Output:
    x, mask = output.last_hidden_state, output.attention_mask
    if isinstance(head, LanguageHead):
        assert embedding is not None
        return dataclasses.replace(output, logits=head(x[:, -logits_to_keep:], embedding))
    rows = jnp.arange(x.shape[0])
    match spec:
        case specs.Pooler():
            return dataclasses.replace(output, pooler_output=head(x[rows, mask.argmax(1)]))
        case specs.Spans():
            start_logits, end_logits = jnp.unstack(head(x), axis=-1)
            return dataclasses.replace(output, start_logits=start_logits, end_logits=end_logits)
        case specs.Classifier(pooling=specs.FirstToken()):
            x = x[rows, mask.argmax(1)]
        case specs.Classifier(pooling=specs.LastOccurrence(token_id=token_id)):
            last = jnp.where(mask & (ids == token_id), jnp.arange(x.shape[1]), -1).max(1)
            x = jnp.where(last[:, None] >= 0, x[rows, last], jnp.nan)
    return dataclasses.replace(output, logits=head(x))
