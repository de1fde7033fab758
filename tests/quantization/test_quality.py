"""The short names on published models, by KL divergence from float32 in nats per token."""

import argparse
import dataclasses
import inspect
from pathlib import Path

import pytest

import jquant
from jquant.evaluation import Baseline, Text
from jquant.quantization import SCHEMES

pytestmark = pytest.mark.hub
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def baseline(model, text, windows, length=512):
    return Baseline(model, Text(text=text, windows=windows, length=length).batch(model).split(1))


@pytest.fixture
def wiki(shared):
    return (shared / "data/wiki.test.raw").read_text("utf-8")[:20000]


def test_int4_and_int8_hold_on_code_and_chat():
    model = jquant.load(SMOL)
    searched, plain, fine = (jquant.quantize(model, scheme) for scheme in ("int4", "int4-rtn", "int8"))
    assert jquant.weight_bytes(searched) < 90e6
    assert jquant.weight_bytes(fine) < 146e6
    for text in (inspect.getsource(argparse), Path(__file__).with_name("chat.txt").read_text("utf-8")):
        compare = baseline(model, text, 1).compare
        assert compare(searched).kl < min(0.15, 0.7 * compare(plain).kl)
        assert compare(fine).kl < 0.002


@pytest.mark.shared
def test_no_short_name_is_ruined_by_gpt2s_head(wiki):
    model = jquant.load("openai-community/gpt2")
    exact = baseline(model, wiki, 4)
    assert exact.compare(jquant.quantize(model, "w8a8")).perplexity < 1.02 * exact.fidelity.perplexity
    assert exact.compare(jquant.quantize(model, "int4")).kl < 0.06
    assert exact.compare(jquant.quantize(model, "int8")).kl < 0.002


@pytest.mark.shared
@pytest.mark.parametrize("name", ["EleutherAI/pythia-160m", "google/flan-t5-base"])
def test_int4_beats_plain_rounding_in_other_families(name, wiki):
    model = jquant.load(name)
    compare = baseline(model, wiki, 2, 256).compare
    searched, plain = (compare(jquant.quantize(model, scheme)).kl for scheme in ("int4", "int4-rtn"))
    assert searched < 0.7 * plain


@pytest.mark.shared
def test_a_small_sample_of_other_articles_lowers_the_loss(shared, wiki):
    model, text = jquant.load(SMOL), (shared / "data/wiki.valid.tokens").read_text("utf-8")[:200_000]
    sample = Text(text=text.replace("<unk> ", ""), windows=256, length=128).batch(model).inputs["input_ids"][::16]
    # The head takes the longest to calibrate, and loses the least.
    scheme, compare = dataclasses.replace(SCHEMES["int4"], head=None), baseline(model, wiki, 4, 256).compare
    calibrated, data_free = (compare(jquant.quantize(model, scheme, calibration=data)).kl for data in (sample, None))
    assert calibrated < 0.8 * data_free
