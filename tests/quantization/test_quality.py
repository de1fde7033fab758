"""The short names on published models, by KL divergence from float32 in nats per token."""

import argparse
import inspect
from pathlib import Path

import pytest

import jquant
from jquant.evaluation import Baseline, Text

pytestmark = pytest.mark.hub


def baseline(model, text, windows):
    return Baseline(model, Text(text=text, windows=windows).batch(model).split(1))


def test_int4_beats_plain_rounding_on_code_and_chat():
    model = jquant.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    searched, plain = (jquant.quantize(model, scheme) for scheme in ("int4", "int4-rtn"))
    assert jquant.weight_bytes(searched) < 90e6
    assert jquant.weight_bytes(jquant.quantize(model, "int8")) < 146e6
    for text in (inspect.getsource(argparse), Path(__file__).with_name("chat.txt").read_text("utf-8")):
        compare = baseline(model, text, 1).compare
        assert compare(searched).kl < min(0.15, 0.7 * compare(plain).kl)


@pytest.mark.shared
def test_no_short_name_is_ruined_by_gpt2s_head(shared):
    model = jquant.load("openai-community/gpt2")
    exact = baseline(model, (shared / "data/wiki.test.raw").read_text("utf-8")[:20000], 4)
    assert exact.compare(jquant.quantize(model, "w8a8")).perplexity < 1.02 * exact.fidelity.perplexity
    assert exact.compare(jquant.quantize(model, "int4")).kl < 0.06
