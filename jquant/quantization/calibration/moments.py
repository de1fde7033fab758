"""Sums up what a matrix sees over all batches."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jquant.nn.dense import ExpertDense, Matrix
from jquant.nn.layer import layers
from jquant.quantization.calibration.steps import Flow, Run, observe, without_padding

product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Moments:
    """Of the inputs `X` `[M, K]`. For experts, `count` and `gram` lead with the expert axis.

    Attributes:
        peak: `[K]`, the largest magnitudes.
        squares: `[K]`, the sums of squares.
        count: the number of rows that are not zero.
        gram: `X.T @ X`.
        drift: `[2, K, K]`, `(float model's X - X).T @ X` over the first and over the second half of the data.
        residual_drift: `[2, N, K]`, likewise for the residual stream that the outputs are added to.
        output_peak: `[N]`, the largest magnitudes of the outputs.
    """

    peak: jax.Array
    squares: jax.Array
    count: jax.Array
    gram: jax.Array | None = None
    drift: jax.Array | None = None
    residual_drift: jax.Array | None = None
    output_peak: jax.Array | None = None


class Wanted(NamedTuple):
    """Which of the optional moments to compute.

    Attributes:
        stresses_first: whether, in `gram` and `drift`, a sequence's first token counts half as much as all its tokens.
            Most heads park their attention on that token, so an error in its key or value reaches every later one.
    """

    gram: bool = False
    residual_drift: bool = False
    output_peak: bool = False
    stresses_first: bool = False


@dataclasses.dataclass(frozen=True)
class Stream:
    """A step's module, and every batch as it reaches that step."""

    module: nnx.Module
    flows: Sequence[Flow]


def call_order(run: Run, stream: Stream) -> list[str]:
    """The matrices that a step multiplies by, in that order."""
    return list(_paths.eval_shape(run, nnx.split(stream.module), stream.flows[0]).paths)


def advance(run: Run, stream: Stream) -> list[Flow]:
    parts = nnx.split(stream.module)
    return [jax.block_until_ready(_advance(run, parts, flow)) for flow in stream.flows]


def gather(run: Run, path: str, wanted: Wanted, stream: Stream, exact: Stream | None = None) -> Moments:
    """The drifts need `exact`: the same batches in the float model."""
    parts, exact_parts = nnx.split(stream.module), exact and nnx.split(exact.module)
    total = None
    for index, flow in enumerate(stream.flows):
        halves = np.array([2 * index, 2 * index + 1]) // len(stream.flows)
        found = _moments(run, path, wanted, parts, flow, exact_parts, exact and exact.flows[index], halves)
        total = jax.block_until_ready(found if total is None else _merged(total, found))
    assert total is not None
    return total


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Order:
    paths: tuple[str, ...]


@functools.partial(jax.jit, static_argnums=0)
def _paths(run: Run, parts: Any, flow: Flow) -> _Order:
    return _Order(tuple(observe(run, parts, flow)[1]))


@functools.partial(jax.jit, static_argnums=0)
def _advance(run: Run, parts: Any, flow: Flow) -> Flow:
    return run(nnx.merge(*parts), flow)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _moments(
    run: Run, path: str, wanted: Wanted, parts: Any, flow: Flow, exact_parts: Any, exact: Flow | None, halves: jax.Array
) -> Moments:
    """`halves` says in which half of the data each half of this batch lies. XLA drops all that follows the matrix."""
    seen, layer = observe(run, parts, flow)[1][path], dict(layers(nnx.merge(*parts)))[path]
    assert isinstance(layer, Matrix)
    x = seen.rows
    is_real = x.any(1)
    found: dict[str, Any] = {"peak": jnp.abs(x).max(0), "squares": jnp.square(x).sum(0), "count": is_real.sum()}
    if wanted.output_peak:
        # Not the layer's own call, which for a convolution would cut windows again.
        y = layer._multiply(x) if seen.experts is None else cast(ExpertDense, layer)(x, seen.experts)
        found["output_peak"] = jnp.abs(y).max(0, where=is_real[:, None], initial=0).astype(jnp.float32)
    if wanted.gram and seen.experts is not None:
        chosen = (seen.experts == jnp.arange(layer.weight_shape[0])[:, None]) & is_real
        found |= {"gram": lax.map(lambda mine: product(x.T * mine, x), chosen), "count": chosen.sum(1)}
    elif wanted.gram:
        stress = _first_token_stress(flow) if wanted.stresses_first else 1
        x *= stress
        found["gram"] = product(x.T, x)
        if exact is not None:
            found["drift"] = _by_halves(observe(run, exact_parts, exact)[1][path].rows * stress - x, x, halves)
        if exact is not None and wanted.residual_drift:
            found["residual_drift"] = _by_halves(_residual_errors(flow, exact), x, halves)
    return Moments(**found)


def _first_token_stress(flow: Flow) -> jax.Array:
    """`[M, 1]`: the square root of each row's weight."""
    assert flow.hidden is not None
    is_first = jnp.arange(flow.hidden.shape[1]) == 0
    return jnp.sqrt(jnp.maximum(is_first * flow.context["lengths"][:, None] / 2, 1)).reshape(-1, 1)


def _by_halves(errors: jax.Array, x: jax.Array, halves: jax.Array) -> jax.Array:
    pieces = zip(jnp.array_split(errors, 2), jnp.array_split(x, 2), halves, strict=True)
    first, second = ((jnp.arange(2) == half)[:, None, None] * product(left.T, right) for left, right, half in pieces)
    return first + second


def _residual_errors(flow: Flow, exact: Flow) -> jax.Array:
    """`[M, N]`, less for tokens of a huge norm: norms divide their errors away, and fitting them harms the rest."""
    assert exact.hidden is not None and flow.hidden is not None
    sizes = jnp.square(without_padding(exact.hidden, flow)).sum(-1, keepdims=True)
    typical = jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan))
    shares = jnp.where(sizes > 0, jnp.minimum(1, 2 * typical / sizes), 0)
    return lax.collapse(without_padding(exact.hidden - flow.hidden, flow) * shares, 0, 2)


@functools.partial(jax.jit, donate_argnums=0)
def _merged(total: Moments, more: Moments) -> Moments:
    peak, output_peak = jax.tree.map(jnp.maximum, (total.peak, total.output_peak), (more.peak, more.output_peak))
    return dataclasses.replace(jax.tree.map(jnp.add, total, more), peak=peak, output_peak=output_peak)
