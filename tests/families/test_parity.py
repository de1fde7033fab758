"""Every family and every switch against transformers."""

import numpy as np
import pytest

import jquant
from tests import tiny
from tests.families import harness, routing
from tests.families.cases import FAMILIES, SWITCHES

CASES = [pytest.param(case, id=name) for name, case in FAMILIES.items()]
CASES += [pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in SWITCHES]


@pytest.mark.parametrize("case", CASES)
def test_matches_transformers(case):
    reference, folder = harness.checkpoint(case)
    inputs = harness.batch(reference.config)
    expected = harness.expected(reference, inputs)
    for setting in case.switch:
        assert_matters(setting, case, reference, inputs, expected)

    model = jquant.load(folder)
    harness.assert_close(harness.real(model(**inputs)), expected)
    if model.decoder is not None:
        harness.assert_close(harness.cached_logits(model, inputs, chunk=4), expected)

    _, scores = routing.run(model, inputs)
    for scheme, limit in (("int8", 0.1), ("int4", 0.6)):
        output, own_scores = routing.run(jquant.load(folder, quantize=scheme), inputs, led_by=scores)
        assert 1e-4 < harness.relative_error(harness.real(output), expected) < limit
        for own, exact in zip(own_scores, scores, strict=True):
            # Inside a model, padding comes last.
            is_real = np.sort(harness.MASK)[:, ::-1] == 1
            assert harness.relative_error(own[is_real], exact[is_real]) < limit


def assert_matters(setting, case, reference, inputs, expected):
    """Without this setting, the same weights, wherever they still fit, give other logits."""
    others = {name: value for name, value in case.switch.items() if name != setting}
    plain = tiny.build(case.architecture, **case.base | others)
    shapes = {name: tensor.shape for name, tensor in plain.state_dict().items()}
    fitting = {name: tensor for name, tensor in reference.state_dict().items() if shapes.get(name) == tensor.shape}
    if setting == "tie_word_embeddings" and case.switch[setting]:
        del fitting["lm_head.weight"]
    plain.load_state_dict(fitting, strict=False)
    unswitched = harness.expected(plain, inputs)
    assert unswitched.shape != expected.shape or np.abs(unswitched - expected).max() > 30 * harness.TOLERANCE
