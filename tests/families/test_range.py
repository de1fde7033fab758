"""Sixteen-bit arithmetic, and T5's values beyond float16."""

import functools

import numpy as np
import pytest

import jquant
from jquant.quantization import AWQ, SCHEMES, SmoothQuant
from tests import tiny
from tests.families import harness


@functools.cache
def overflowing_t5():
    """Its feed-forward layers pass 65,504 inside and at their outputs, while all weights fit float16."""
    model, folder = harness.family("mt5")

    def enlarge(tensors):
        for name in tensors:
            if "DenseReluDense" in name:
                tensors[name] = tensors[name] * (10 if ".wo." in name else 200)

    folder = tiny.edited(folder, tensors=enlarge)
    reference, peaks = harness.reference(type(model), folder), []
    for stack in (reference.encoder, reference.decoder):
        down = stack.block[0].layer[-1].DenseReluDense.wo
        down.register_forward_hook(lambda _, given, result: peaks.extend([given[0].abs().max(), result.abs().max()]))
    inputs = harness.batch(reference.config)
    expected = harness.expected(reference, inputs)
    assert min(peaks) > 65504
    return folder, inputs, expected


def test_t5_in_float16():
    folder, inputs, expected = overflowing_t5()
    model = jquant.load(folder, dtype="float16")
    assert harness.relative_error(harness.real(model(**inputs)), expected) < 0.03
    assert harness.relative_error(harness.cached_logits(model, inputs, chunk=1), expected) < 0.03


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("int8", "float32"), *(pytest.param(name, "float16", marks=pytest.mark.slow) for name in SCHEMES)],
)
def test_t5_is_finite_under_each_scheme(scheme, dtype):
    folder, inputs, _ = overflowing_t5()
    uses_data = SCHEMES[scheme].needs_calibration or isinstance(SCHEMES[scheme].smoothing, SmoothQuant | AWQ)
    calibration = [inputs] if uses_data else None
    logits = harness.real(jquant.load(folder, quantize=scheme, dtype=dtype, calibration=calibration)(**inputs))
    assert np.isfinite(logits).all() and logits.std() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "bloom", "whisper", "wav2vec2", "wav2vec2-bert", "bert"])
def test_bfloat16(name):
    reference, folder = harness.family(name)
    inputs = harness.batch(reference.config)
    output = jquant.load(folder, dtype="bfloat16")(**inputs)
    assert (output.last_hidden_state.dtype, output.logits.dtype) == ("bfloat16", "float32")
    assert harness.relative_error(harness.real(output), harness.expected(reference, inputs)) < 0.05
