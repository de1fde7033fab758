"""Where in a model the error arises.

It is measured on the residual stream, which smoothing and other rescalings between a norm and a matrix leave alone.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jquant.errors import InputError
from jquant.evaluation.batches import Batch
from jquant.evaluation.fidelity import progress_bar
from jquant.models import Transformer
from jquant.models.block import Block
from jquant.models.io import StackInputs
from jquant.nn.context import Context
from jquant.quantization import to


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerError:
    """The root mean square, over positions, of a layer's error relative to its output in the float model.

    Attributes:
        own: when the layer is given the float model's input.
        accumulated: when it is given its own model's, with the errors of all earlier layers.
    """

    path: str
    own: float
    accumulated: float


# Outputs `[B, T, D]` and their masks `[B, T]`, by path and in the order of the pass.
_Outputs = dict[str, tuple[jax.Array, jax.Array]]


def layer_errors(
    reference: Transformer, model: Transformer, batches: Sequence[Batch], *, progress: bool | None = None
) -> tuple[LayerError, ...]:
    """The errors of each stack's front end, of every attention and feed-forward layer, and of the head."""
    if model.spec != reference.spec:
        raise InputError("The two models have different layers; compare versions of one model.")
    # Values that are recorded inside a trace cannot leave a `shard_map`.
    reference, model = (each if each.mesh is None else to(each, mesh=None) for each in (reference, model))
    totals: dict[str, Any] = {}
    for batch in progress_bar(batches, "Layers", progress):
        sums = jax.device_get(_error_sums(reference.anonymous(), model.anonymous(), batch))
        for path, values in sums.items():
            totals[path] = totals.get(path, 0) + values.astype(np.float64)
    return tuple(
        LayerError(path=path, own=float(np.sqrt(own / count)), accumulated=float(np.sqrt(accumulated / count)))
        for path, (own, accumulated, count) in totals.items()
    )


@jax.jit
def _error_sums(reference: Transformer, model: Transformer, batch: Batch) -> Mapping[str, jax.Array]:
    expected = _outputs(reference, batch, {})
    own, accumulated = _outputs(model, batch, expected), _outputs(model, batch, {})
    # A plain dict would come back sorted.
    sums = collections.OrderedDict[str, jax.Array]()
    for path, (exact, mask) in expected.items():
        mask &= batch.compared.any(1, keepdims=True)
        # Position by position, or else the few tokens with huge activations would be all that counts.
        energy = jnp.maximum(jnp.square(exact).sum(-1), jnp.finfo(jnp.float32).tiny)
        errors = [(jnp.square(found[path][0] - exact).sum(-1) / energy).sum(where=mask) for found in (own, accumulated)]
        sums[path] = jnp.stack([*errors, mask.sum()])
    return sums


def _outputs(model: Transformer, batch: Batch, forced: _Outputs) -> _Outputs:
    """Runs the model. Where `forced` has a layer's output, the next layer reads that instead."""
    outputs: _Outputs = {}

    def record(path: str, x: jax.Array, context: Context) -> jax.Array:
        outputs[path] = x, jnp.arange(x.shape[1]) < context.lengths[:, None]
        return forced.get(path, outputs[path])[0]

    model = nnx.clone(model)
    for name in ("encoder", "decoder"):
        if (stack := getattr(model, name)) is not None:
            stack.blocks = nnx.List(_Recorded(block, name, index, record) for index, block in enumerate(stack.blocks))
    # Calling the model would start a trace of its own, which the recorded values could not leave.
    given: dict[str, Any] = dict(batch.inputs)
    ids, mask = given.pop("decoder_input_ids", None), given.pop("decoder_attention_mask", None)
    inputs, encoded = model.check_inputs(**given), None
    if model.encoder is not None and model.decoder is not None:
        encoded = model.encoder(inputs, model.embedding, model.dtype, model.backend)
        inputs = StackInputs(ids=ids, mask=mask)
    logits = model.run(inputs, encoded=encoded).logits
    if logits is not None:
        # Softmax ignores a shift of all logits.
        outputs["head"] = logits - logits.mean(-1, keepdims=True), jnp.asarray(batch.compared)
    return outputs


class _Recorded(nnx.Module):
    """Stands in for a block, and runs it a stage at a time."""

    def __init__(
        self, block: Block, stack: str, index: int, record: Callable[[str, jax.Array, Context], jax.Array]
    ) -> None:
        self.block, self.spec, self.stack, self.index, self.record = block, block.spec, stack, index, record

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        if self.index == 0:
            x = self.record(f"{self.stack}.frontend", x, context)
        for stage in self.spec.stages:
            self.block.spec = self.spec.replace(stages=(stage,))
            names = "+".join(branch.name for branch in stage.branches)
            x = self.record(f"{self.stack}.blocks.{self.index}.{names}", self.block(x, context), context)
        return x
