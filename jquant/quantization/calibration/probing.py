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
from jquant.nn.dense import Dense, Embed, Matrix
from jquant.nn.layer import Layer, layers
from jquant.nn.weights import Composite, HostWeight, Part
from jquant.quantization.calibration.batches import flows
from jquant.quantization.calibration.steps import Flow, Run, observe, steps
from jquant.quantization.rounding import Rows
from jquant_kernels import QArray

type Read = Callable[[str], tuple[HostWeight | Rows, np.ndarray | None]]


def probe(model: Transformer, read: Read, tokens: int) -> dict[str, np.ndarray]:
    """The mean square of each matrix's inputs on this many made-up tokens.

    There is nothing for a speech model, or for one whose modules have been replaced, since its spec no longer says what
    it computes.

    The weights of `model` are not used. `read` gives a layer's weight and bias, and two stages' are held at a time. The
    arithmetic is always the same, so the weights do not depend on the backend or the dtype that they are for.
    """
    spec = model.spec
    stacks = [stack for stack in (spec.encoder, spec.decoder) if stack is not None]
    if not all(isinstance(stack.frontend, specs.Tokens) for stack in stacks):
        return {}
    ids = _made_up_tokens(spec, stacks, tokens, model.origin.generation_config.get("bos_token_id"))
    # The tables and the head are the largest matrices, so the twin knows only the tokens that it will see.
    known = np.union1d(ids, [spec.decoder_start_id or 0])
    twin = Transformer(_renumbered(spec, known), dtype=jnp.float32, backend=jquant_kernels.resolve_backend("auto"))
    if not _structure(twin) <= _structure(model):
        return {}
    (flow,) = flows(twin, np.searchsorted(known, ids))
    own, importance = dict(layers(model)), dict[str, jax.Array]()
    for step in steps(twin):
        empty = [(path, layer) for path, layer in layers(step.module) if layer.backend == "auto"]
        for path, layer in empty:
            name = step.prefix + path
            is_whole = layer.weight_shape == own[name].weight_shape
            _fill(layer, *(read(name) if is_whole else _known_rows(layer, name, read, known)))
        # The last stage ran while this one was read. Without a wait, the weights of all could queue up.
        flow, squares = _mean_squares(step.run, nnx.split(step.module), jax.block_until_ready(flow))
        importance |= {step.prefix + path: square for path, square in squares.items()}
        for _, layer in empty if step.prefix else ():
            setattr(layer, layer.weight_name, nnx.Param(None))
    found = jax.device_get(importance)
    # A weight that is not finite spoils what follows it, and is reported by name when it is rounded.
    return {path: square for path, square in found.items() if np.isfinite(square).all()}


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


def _renumbered(spec: specs.ModelSpec, known: np.ndarray) -> specs.ModelSpec:
    """The spec with only these tokens in its vocabularies."""
    numbers = {int(token): index for index, token in enumerate(known)}

    def cut(table: specs.Vocabulary | None) -> specs.Vocabulary | None:
        return table and table.replace(size=len(known))

    changes: dict[str, Any] = {"vocabulary": cut(spec.vocabulary)}
    for name in ("encoder", "decoder"):
        if stack := getattr(spec, name):
            changes[name] = stack.replace(frontend=stack.frontend.replace(vocabulary=cut(stack.frontend.vocabulary)))
    if isinstance(head := spec.head, specs.Classifier) and isinstance(head.pooling, specs.LastOccurrence):
        changes["head"] = head.replace(pooling=specs.LastOccurrence(token_id=numbers.get(head.pooling.token_id, -1)))
    return spec.replace(decoder_start_id=numbers[spec.decoder_start_id or 0], **changes)


def _structure(model: Transformer) -> set[tuple[object, ...]]:
    """Each module's place and class, and what each layer takes in."""
    return {
        (path, type(module), (module.weight_shape[1:], module.bias is None) if isinstance(module, Layer) else None)
        for path, module in nnx.iter_modules(model)
        if path
    }


def _known_rows(layer: Layer, path: str, read: Read, known: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The weight and bias of a twin's layer that has a row for each token."""
    if not isinstance(layer, Embed):
        # Nothing looks at the logits.
        zeros = np.zeros(layer.weight_shape, np.float32)
        return zeros, None if layer.bias is None else zeros[:, 0]
    weight, _ = read(path)
    table = weight.parts[0].weight if isinstance(weight, Composite) else weight
    # The decoder's start token may lie beyond an encoder's own table.
    rows = np.minimum(known, table.shape[0] - 1)
    if isinstance(table, QArray):
        return np.asarray(jquant_kernels.lookup(table, jnp.asarray(rows), jnp.float32)), None
    return np.asarray(table[rows]), None


def _fill(layer: Layer, weight: HostWeight | Rows, bias: np.ndarray | None) -> None:
    if isinstance(layer, Matrix):
        # Or attention would be rounded on some processors.
        layer.activations = "float"
    if isinstance(weight, QArray | Composite):
        layer.assign(weight, bias)
    elif isinstance(layer, Dense):
        # As a part, the matrix is read as it lies, with no transposed copy. For one use, it is not worth moving either.
        layer.backend = jquant_kernels.resolve_backend("auto")
        stored = Composite((Part(weight[:]),)), None if bias is None else bias.astype(np.float32)
        layer.hold(*jax.device_put(stored, may_alias=True))
    else:
        layer.assign(weight[:], bias)


@functools.partial(programs.jit, static_argnums=0)
def _mean_squares(run: Run, parts: Any, flow: Flow) -> tuple[Flow, dict[str, jax.Array]]:
    flow, seen = observe(run, parts, flow)
    # So few tokens say too little about any one expert.
    return flow, {path: jnp.square(each.rows).mean(0) for path, each in seen.items() if each.experts is None}
