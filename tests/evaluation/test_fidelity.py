"""The figures against those computed from transformers' outputs."""

import copy
import json

import numpy as np
import pytest
import torch

import jquant
from jquant.errors import InputError
from jquant.evaluation import Baseline, Report, Result, Text, layer_errors
from tests import tiny
from tests.evaluation import models

TEXT = models.words(80)


def disturbed(model, name):
    """A copy with noise on one matrix, standing in for a quantized model that transformers can run as well."""
    twin = copy.deepcopy(model)
    weight = twin.get_parameter(name)
    weight += 0.5 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return twin, jquant.load(tiny.save(twin))


def divergence(expected, actual):
    return torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (expected, actual)))


@pytest.fixture(scope="module")
def decoder():
    reference, folder, tokenizer = models.llama()
    model = jquant.load(folder)
    ids = torch.tensor(tokenizer(TEXT).input_ids[1:76]).reshape(5, 15)
    windows = torch.cat([torch.ones(5, 1, dtype=int), ids], 1)
    # Five windows in batches of two, so that the last batch has a filler row.
    return reference, model, windows, Text(text=TEXT, length=16).batch(model).split(2)


def test_decoder(decoder):
    reference, model, windows, batches = decoder
    twin, ours = disturbed(reference, "model.layers.1.mlp.down_proj.weight")
    expected, actual = reference(windows, labels=windows), twin(windows, labels=windows)
    baseline = Baseline(model, batches)
    found = baseline.compare(ours)
    kl = divergence(expected.logits, actual.logits)
    assert baseline.fidelity.perplexity == pytest.approx(expected.loss.exp().item(), rel=1e-4)
    assert (baseline.fidelity.kl, baseline.fidelity.top1) == (0, 1)
    assert found.perplexity == pytest.approx(actual.loss.exp().item(), rel=1e-4)
    assert found.kl == pytest.approx(kl.mean().item(), rel=1e-3)
    assert found.kl_error == pytest.approx(kl.mean(1).std().item() / 5**0.5, rel=1e-2)
    assert found.top1 == pytest.approx((expected.logits.argmax(2) == actual.logits.argmax(2)).float().mean().item())
    assert found.top1 < 1 and found.positions == 80


def test_layer_errors_find_the_damaged_layer(decoder):
    reference, model, windows, batches = decoder
    twin, ours = disturbed(reference, "model.layers.0.mlp.down_proj.weight")
    errors = {error.path: error for error in layer_errors(model, ours, batches)}
    stages = [f"decoder.blocks.{index}.{name}" for index in (0, 1) for name in ("attention", "feed_forward")]
    assert list(errors) == ["decoder.frontend", *stages, "head"]
    expected, actual = (m(windows, output_hidden_states=True).hidden_states[1] for m in (reference, twin))
    relative = ((actual - expected).square().sum(2) / expected.square().sum(2)).mean().sqrt().item()
    assert errors[stages[1]].own == pytest.approx(relative, rel=1e-3)
    assert [path for path, error in errors.items() if error.own > 1e-5] == [stages[1]]
    assert [path for path, error in errors.items() if error.accumulated > 1e-5] == [*stages[1:], "head"]


def test_a_broken_model_is_not_reported_as_a_good_one(decoder):
    _, model, _, batches = decoder
    broken = jquant.to(model, backend=model.backend)
    broken.decoder.final_norm.assign(np.full(64, np.nan, np.float32), backend=model.backend)
    fidelity = Baseline(model, batches).compare(broken)
    assert np.isnan([fidelity.kl, fidelity.perplexity]).all() and fidelity.top1 < 0.1
    result = Result(name="broken", weight_bytes=1, load_seconds=0, fidelity=fidelity, scores={}, speed=None)
    report = Report(model="tiny", device="cpu", results=(result, result))
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["results"][1]["fidelity"]["kl"] is None
    assert "nan" in report.table()


def test_encoder_decoder_predicts_the_second_half_of_each_window():
    reference, folder, tokenizer = models.t5()
    model = jquant.load(folder)
    ids = torch.tensor(tokenizer(TEXT).input_ids[:48]).reshape(3, 16)
    inputs = {"input_ids": torch.cat([ids[:, :8], torch.full((3, 1), 2)], 1), "labels": ids[:, 8:].contiguous()}
    twin, ours = disturbed(reference, "encoder.block.0.layer.1.DenseReluDense.wo.weight")
    expected, actual = reference(**inputs), twin(**inputs)
    batches = Text(text=TEXT, length=17, windows=3).batch(model).split(3)
    found = Baseline(model, batches).compare(ours)
    assert found.perplexity == pytest.approx(actual.loss.exp().item(), rel=1e-4)
    assert found.kl == pytest.approx(divergence(expected.logits, actual.logits).mean().item(), rel=1e-3)
    errors = layer_errors(model, ours, batches)
    assert [error.path for error in errors if error.own > 1e-5] == ["encoder.blocks.0.feed_forward"]
    assert errors[-1].accumulated > 1e-3


@pytest.mark.slow
def test_encoder_predicts_hidden_tokens():
    reference, folder, tokenizer = models.bert()
    model = jquant.load(folder)
    ids = torch.tensor([[1, *tokenizer(TEXT).input_ids[1:15], 2]])
    hidden = torch.isin(torch.arange(16), torch.tensor([2, 9]))
    loss = reference(ids.masked_fill(hidden, 3), labels=ids.masked_fill(~hidden, -100)).loss
    found = Baseline(model, [Text(text=TEXT, length=16, windows=1).batch(model)]).fidelity
    assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert (found.positions, found.kl_error) == (2, None)


def test_windows_fit_the_position_table():
    model = jquant.load(models.with_tokenizer(tiny.gpt2()[0])[1])
    assert Text(text=models.words(200)).batch(model).targets.shape == (2, 96)
    with pytest.raises(InputError, match="use a length of 96"):
        Text(text=models.words(200), length=97).batch(model)


def test_other_models_are_refused(decoder):
    _, model, _, batches = decoder
    other = jquant.load(models.t5()[1])
    with pytest.raises(InputError, match="different vocabularies"):
        Baseline(model, batches).compare(other)
    with pytest.raises(InputError, match="different layers"):
        layer_errors(model, other, batches)
