"""Finds which inputs of each matrix are large, without data: trained models have the same outliers on any tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jquant_kernels
from jquant import programs, specs
from jquant.models import Transformer
from jquant.nn.dense import Dense
from jquant.nn.layer import Layer, layers
from jquant.nn.weights import Composite, HostWeight, Part
from jquant.quantization.calibration.batches import flows
from jquant.quantization.calibration.steps import Flow, Run, observe, steps

Read = Callable[[str], tuple[HostWeight, np.ndarray | None]]


def probe(model: Transformer, read: Read, tokens: int) -> dict[str, np.ndarray]:
    """The mean square of each matrix's inputs on this many made-up tokens; nothing for a speech model.

    The weights of `model` are not used. `read` gives a layer's weight and bias, and one stage's are held at a time. The
    arithmetic is always the same, so the weights do not depend on the backend or the dtype that they are for.
    """
    spec = model.spec
    stacks = [stack for stack in (spec.encoder, spec.decoder) if stack is not None]
    if not all(isinstance(stack.frontend, specs.Tokens) for stack in stacks):
        return {}
    twin = Transformer(spec, dtype=jnp.float32, backend=jquant_kernels.resolve_backend("auto"))
    (flow,) = flows(twin, _made_up_tokens(spec, stacks, tokens, model.origin.generation_config.get("bos_token_id")))
    importance: dict[str, np.ndarray] = {}
    for step in steps(twin):
        empty = [(path, layer) for path, layer in layers(step.module) if layer.backend == "auto"]
        for path, layer in empty:
            _fill(layer, *read(step.prefix + path))
        flow, squares = _mean_squares(step.run, nnx.split(step.module), flow)
        importance |= {step.prefix + path: square for path, square in jax.device_get(squares).items()}
        for _, layer in empty if step.prefix else ():
            setattr(layer, layer.weight_name, nnx.Param(None))
    # A weight that is not finite spoils what follows it, and is reported by name when it is rounded.
    return {path: square for path, square in importance.items() if np.isfinite(square).all()}


def _made_up_tokens(spec: specs.ModelSpec, stacks: list[specs.StackSpec], most: int, start: object) -> np.ndarray:
    """Ids by Zipf's law, since most vocabularies list their frequent tokens first."""
    own = (stack.frontend.vocabulary for stack in stacks if isinstance(stack.frontend, specs.Tokens))
    size = min(table.size for table in (spec.vocabulary, *own) if table is not None)
    count = min(most, *(stack.max_length or most for stack in stacks))
    # The golden ratio spreads the draws evenly, and gives the same ones with any NumPy.
    draws = np.arange(1, count + 1) * (5**0.5 - 1) / 2 % 1
    first = max(1, size // 2000)
    ids = (first * (size / first) ** draws).astype(np.int32)[None] % size
    # Some models go astray without the token that they always began with.
    if isinstance(start, int) and 0 <= start < size:
        ids[0, 0] = start
    return ids


def _fill(layer: Layer, weight: HostWeight, bias: np.ndarray | None) -> None:
    if isinstance(layer, Dense) and isinstance(weight, np.ndarray):
        # As a part, the matrix is read as it lies, with no transposed copy.
        weight = Composite((Part(weight),))
    layer.assign(weight, bias)


@functools.partial(programs.jit, static_argnums=0)
def _mean_squares(run: Run, parts: Any, flow: Flow) -> tuple[Flow, dict[str, jax.Array]]:
    flow, seen = observe(run, parts, flow)
    # So few tokens say too little about any one expert.
    return flow, {path: jnp.square(each.rows).mean(0) for path, each in seen.items() if each.experts is None}
