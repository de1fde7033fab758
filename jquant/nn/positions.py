"""Position encodings. Angles and distances are never computed in 16 bits, which would merge neighbours."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jquant import specs
from jquant.nn.context import Context
from jquant.nn.dense import Embed
from jquant_kernels import Rotation


class Position(nnx.Module):
    """Tells attention about positions, by rotating queries and keys or by a bias. The base class does neither."""

    def rotation(self, context: Context) -> Rotation | None:
        return None

    def score_bias(self, distances: jax.Array, scaled_queries: jax.Array | None) -> jax.Array | None:
        """`[B, H, T, S]`, from each key's slot minus the query's, `[B, T, S]`."""
        return None


class Rotary(Position):
    def __init__(self, spec: specs.Rotary) -> None:
        self.spec = spec

    def rotation(self, context: Context) -> Rotation:
        if self.spec not in context.rotations:
            context.rotations[self.spec] = self._rotation(context)
        return context.rotations[self.spec]

    def _rotation(self, context: Context) -> Rotation:
        angles = context.positions[..., None] * self._frequencies(context.extents[:, None, None])

        def compute() -> Rotation:
            return Rotation(jnp.cos(angles) * self.spec.magnitude, jnp.sin(angles) * self.spec.magnitude)

        # XLA would compute these again inside every layer. On CPU it drops barriers, but it keeps a conditional.
        if context.backend != "cpu":
            return jax.lax.optimization_barrier(compute())
        return jax.lax.cond(context.extents.min() >= 0, compute, lambda: Rotation(*[angles * jnp.nan] * 2))

    def _frequencies(self, lengths: jax.Array) -> jax.Array:
        frequencies = jnp.asarray(self.spec.frequencies, jnp.float32)
        match self.spec.long_context:
            case specs.LongFrequencies(context=context, frequencies=long):
                return jnp.where(lengths > context, jnp.asarray(long, jnp.float32), frequencies)
            case specs.GrowingBase(context=context, factor=factor):
                growth = factor * jnp.maximum(lengths, context) / context - (factor - 1)
                return frequencies * growth ** -np.linspace(0, 1, len(frequencies), dtype=np.float32)
            case None:
                return frequencies


class Alibi(Position):
    def __init__(self, spec: specs.Alibi) -> None:
        self.slopes = spec.slopes

    def score_bias(self, distances: jax.Array, scaled_queries: jax.Array | None) -> jax.Array:
        return jnp.asarray(self.slopes, jnp.float32)[:, None, None] * -jnp.abs(distances[:, None])


class RelativeBuckets(Position):
    def __init__(self, spec: specs.RelativeBuckets) -> None:
        self.spec = spec
        self.table = Embed(spec.num_buckets, spec.num_heads, role=None)

    def score_bias(self, distances: jax.Array, scaled_queries: jax.Array | None) -> jax.Array:
        reach = self.spec.max_distance
        by_distance = self.table(jnp.asarray(self._buckets(np.arange(-reach, reach + 1)))).T
        return by_distance[:, jnp.clip(distances, -reach, reach) + reach].swapaxes(0, 1)

    def _buckets(self, distances: np.ndarray) -> np.ndarray:
        count = self.spec.num_buckets // (2 if self.spec.bidirectional else 1)
        exact = count // 2
        size = np.abs(distances) if self.spec.bidirectional else np.maximum(-distances, 0)
        # In float32, as the models were trained: some distances lie on the edge of a bucket.
        share = np.log(np.maximum(size, 1).astype(np.float32) / exact) / math.log(self.spec.max_distance / exact)
        far = np.minimum(exact + (share * (count - exact)).astype(np.int32), count - 1)
        return np.where(size < exact, size, far) + count * ((distances > 0) & self.spec.bidirectional)


class RelativeKeys(Position):
    def __init__(self, spec: specs.RelativeKeys) -> None:
        self.spec = spec
        self.table = Embed(spec.behind + spec.ahead + 1, spec.head_dim, role=None)

    def score_bias(self, distances: jax.Array, scaled_queries: jax.Array | None) -> jax.Array:
        assert scaled_queries is not None
        scores = self.table.attend(scaled_queries).swapaxes(1, 2)
        rows = jnp.clip(distances, -self.spec.behind, self.spec.ahead) + self.spec.behind
        return jnp.take_along_axis(scores, rows[:, None], axis=-1)


def attention_position(spec: specs.AttentionPosition | None) -> Position:
    match spec:
        case specs.Rotary():
            return Rotary(spec)
        case specs.Alibi():
            return Alibi(spec)
        case specs.RelativeBuckets():
            return RelativeBuckets(spec)
        case specs.RelativeKeys():
            return RelativeKeys(spec)
        case None:
            return Position()


def slot_distances(context: Context, starts: jax.Array, count: int, capacity: int) -> jax.Array:
    """`[B or 1, T, S]`: each key's slot minus the query's, for queries from slot `starts[b]` on."""
    distances = jnp.arange(capacity) - jnp.arange(count)[None, :, None]
    return distances if context.buffers is None else distances - starts[:, None, None]


class Sinusoids(nnx.Module):
    def __init__(self, spec: specs.Sinusoids, width: int) -> None:
        self.spec, self.width = spec, width

    def __call__(self, positions: jax.Array) -> jax.Array:
        frequencies = 10000 ** (-np.arange((self.width + 1) // 2) / self.spec.steps)
        angles = (positions[..., None] + self.spec.offset) * frequencies.astype(np.float32)
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., : self.width]


def input_position(spec: specs.InputPosition, width: int) -> Embed | Sinusoids:
    match spec:
        case specs.LearnedPositions():
            return Embed(spec.size, width, role=None)
        case specs.Sinusoids():
            return Sinusoids(spec, width)
