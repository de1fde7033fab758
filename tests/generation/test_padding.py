"""On CPU, a quantized model's products leave out padding and rows that have ended."""

import re

import jax
import numpy as np
import pytest

import jquant
from jquant.nn.dense import Dense, ExpertDense
from jquant.nn.layer import layers
from tests import tiny
from tests.generation import models
from tests.generation.models import slow

IDS, MASK = tiny.left_padded([tiny.token_ids(length, seed=length) for length in (1, 5, 21, 2, 9, 3, 20, 4, 7)])


class EveryRow(Dense):
    def finish(self, *arguments, needed=None):
        return super().finish(*arguments)


class EveryRowsExpert(ExpertDense):
    """Like a caller's own layer, it knows nothing of `needed`."""

    def __call__(self, *arguments):
        return super().__call__(*arguments)


def generate(model, ends):
    """The result, and for each variant of the blocks' products whether it skips rows."""
    traced = jax.jit(
        lambda model: jquant.generate(model, IDS, MASK, max_new_tokens=6, output_logprobs=True, eos_token_id=ends)
    ).trace(model)
    names = re.findall(r"Matmul\([^)]*inputs=rounded[^)]*\)", str(traced.jaxpr))
    return traced.lower().compile()(model), {"skips_rows" in name for name in names if "is_stack" not in name}


@pytest.mark.parametrize("kind", ["rotary", slow("t5"), slow("windowed"), slow("experts")])
def test_results_are_those_of_computing_every_row(kind):
    model, ends = models.model(kind, quantize="int8"), list(range(3, 30))
    thorough = jax.tree.map(lambda leaf: leaf, model)
    for _, layer in layers(thorough):
        layer.__class__ = {Dense: EveryRow, ExpertDense: EveryRowsExpert}.get(type(layer), type(layer))
    (actual, skips), (expected, thorough_skips) = generate(model, ends), generate(thorough, ends)
    assert (skips, thorough_skips) == ({True}, {False})
    assert len(set(np.count_nonzero(expected.logprobs, axis=1))) > 1, "the rows should end at different steps"
    np.testing.assert_array_equal(actual.sequences, expected.sequences)
    np.testing.assert_array_equal(actual.logprobs, expected.logprobs)
