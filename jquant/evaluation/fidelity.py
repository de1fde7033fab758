"""How far a model's predictions are from the float model's, and from the text."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jquant import specs
from jquant.errors import InputError
from jquant.evaluation.batches import NO_TARGET, Batch
from jquant.models import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fidelity:
    """Means over all compared positions.

    Attributes:
        perplexity: None if no position has a target.
        kl: `KL(float model || this model)` in nats.
        kl_error: its standard error, from the spread between rows; None if there is one row.
        top1: the share of positions at which both models' likeliest tokens agree.
    """

    perplexity: float | None
    kl: float
    kl_error: float | None
    top1: float
    positions: int


class _Sums(NamedTuple):
    """Each is `[B]`."""

    surprise: Any
    targets: Any
    kl: Any
    agreed: Any
    positions: Any


class Baseline:
    """The float model's predictions on some batches, to compare any number of models with.

    It keeps the model's head and its inputs, which are far smaller than the logits, and lets the rest of it go.

    Attributes:
        fidelity: the float model's own.
    """

    def __init__(self, model: Transformer, batches: Sequence[Batch], *, progress: bool | None = None) -> None:
        head = model.spec.head
        if not (isinstance(head, specs.LanguageHead) or (isinstance(head, specs.Classifier) and head.pooling is None)):
            raise InputError("This model's head predicts nothing for each position; evaluate one whose head does.")
        if not batches:
            raise InputError("There are no batches to evaluate on.")
        self.batches, self._progress, self._spec = batches, progress, model.spec
        self._head = model.head
        self._tables = (model.embedding,) if isinstance(head, specs.LanguageHead) else ()
        self._states: list[np.ndarray] = []
        sums = []
        for batch in progress_bar(batches, "Float model", progress):
            output = run(model, batch)
            self._states.append(np.asarray(output.last_hidden_state))
            sums.append(jax.device_get(_row_sums(output.logits, output.logits, batch.compared, batch.targets)))
        self.fidelity = _means(sums)

    def compare(self, model: Transformer) -> Fidelity:
        if model.spec.vocabulary != self._spec.vocabulary or type(model.spec.head) is not type(self._spec.head):
            raise InputError("The two models have different vocabularies or heads; compare versions of one model.")
        sums = []
        for batch, state in zip(progress_bar(self.batches, "Comparing", self._progress), self._states, strict=True):
            expected = _apply_head(self._head, state, *self._tables)
            sums.append(jax.device_get(_row_sums(expected, run(model, batch).logits, batch.compared, batch.targets)))
        return _means(sums)


def run(model: Transformer, batch: Batch) -> Any:
    inputs: Any = batch.inputs
    return model(**inputs)


def progress_bar(items: Iterable[Any], title: str, progress: bool | None) -> Iterable[Any]:
    """`progress` is None to draw the bar only on a terminal."""
    return tqdm(items, desc=title, leave=False, disable=None if progress is None else not progress)


@jax.jit
def _apply_head(head: Any, state: jax.Array, *tables: Any) -> jax.Array:
    return head(state, *tables)


@jax.jit
def _row_sums(expected: jax.Array, actual: jax.Array, compared: jax.Array, targets: jax.Array) -> _Sums:
    agreed = expected.argmax(-1) == actual.argmax(-1)
    expected, actual = jax.nn.log_softmax(expected), jax.nn.log_softmax(actual)
    kl = (jnp.exp(expected) * (expected - actual)).sum(-1)
    surprise = -jnp.take_along_axis(actual, targets[..., None], axis=-1)[..., 0]
    has_target = targets != NO_TARGET
    return _Sums(
        surprise=surprise.sum(1, where=has_target),
        targets=has_target.sum(1),
        kl=kl.sum(1, where=compared),
        agreed=(agreed & compared).sum(1),
        positions=compared.sum(1),
    )


def _means(sums: Sequence[_Sums]) -> Fidelity:
    rows = _Sums(*(np.concatenate(column, dtype=np.float64) for column in zip(*sums, strict=True)))
    positions, count = rows.positions.sum(), np.count_nonzero(rows.positions)
    with np.errstate(over="ignore", invalid="ignore"):
        kl = rows.kl.sum() / positions
        spread = np.square(rows.kl - kl * rows.positions).sum()
        return Fidelity(
            perplexity=float(np.exp(rows.surprise.sum() / rows.targets.sum())) if rows.targets.any() else None,
            kl=float(kl),
            kl_error=float(np.sqrt(spread * count / (count - 1)) / positions) if count > 1 else None,
            top1=float(rows.agreed.sum() / positions),
            positions=int(positions),
        )
