"""Guesses spare passes of the model, and change no token."""

import functools

import jax
import numpy as np
import pytest
import torch
import transformers

import jquant
from jquant.errors import InputError
from jquant.generation import History, PromptCache, drivers, generate_many, speculation
from tests import tiny
from tests.generation import models
from tests.generation.models import PROMPTS, ROWS, model, slow, twin, watch

_LOOKUP = {"prompt_lookup_num_tokens": 5}
# With so few tokens left, a model often repeats itself, and often only nearly.
_NARROW = {"suppress_tokens": [*range(10), *range(13, tiny.VOCABULARY)], "eos_token_id": [], "max_new_tokens": 60}


@functools.cache
def assistant(kind):
    """The model with some noise, so that it guesses right only now and then."""
    theirs = models.build(kind)
    for parameter in theirs.parameters():
        parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
    return {"assistant_model": jquant.load(tiny.save(theirs))}


@pytest.fixture
def passes(monkeypatch):
    """Calls of one pass each."""
    monkeypatch.setattr(drivers, "_SECONDS_PER_CALL", 0)
    return watch(monkeypatch, "speculate", speculation)


def assert_unchanged(ours, guessing, **options):
    result, expected = (jquant.generate(ours, **options, **more, output_logprobs=True) for more in (guessing, {}))
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("kind", ["rotary", slow("alibi")])
def test_lookup_gives_transformers_greedy_tokens(kind, passes):
    options = _NARROW | {"input_ids": ROWS[2][None], "eos_token_id": 2}
    result = jquant.generate(model(kind), **options, **_LOOKUP)
    np.testing.assert_array_equal(result.sequences, models.reference(twin(kind), **options).sequences)
    assert 10 < len(passes) < 57
    assert np.concatenate(list(jquant.stream(model(kind), **options, **_LOOKUP)), 1).tolist() == (
        result.sequences[:, -60:].tolist()
    )


@pytest.mark.parametrize("kind", ["rotary", slow("bart")])
def test_an_assistant_with_every_other_option(kind, passes):
    options = models.inputs(kind) | models.rules(kind)
    result = jquant.generate(model(kind), **options, **assistant(kind))
    np.testing.assert_array_equal(result.sequences, models.reference(twin(kind), **options).sequences)
    passes.clear()
    np.testing.assert_array_equal(
        jquant.generate(model(kind), **options, assistant_model=model(kind)).sequences, result.sequences
    )
    assert len(passes) <= 4


@pytest.mark.parametrize(("way", "top_k"), [("assistant", 50), slow("lookup", 0)])
def test_a_seed_gives_the_samples_that_it_gives_without_guesses(way, top_k, passes):
    """So they have the distribution that `test_sampling` checks."""
    guessing = _LOOKUP if way == "lookup" else assistant("learned")
    for seed in range(10):
        options = _NARROW | {"do_sample": True, "seed": seed, "temperature": 0.7, "top_k": top_k}
        assert_unchanged(model("learned"), guessing, input_ids=ROWS[1][None], **options)
    assert 120 < len(passes) < (570 if way == "lookup" else 300)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["long", "dynamic"])
def test_guesses_do_not_cross_a_change_of_frequencies(kind):
    options = {"max_new_tokens": 24, "eos_token_id": []}
    assert_unchanged(model(kind), {"assistant_model": model(kind)}, **PROMPTS, **options)


@pytest.mark.slow
def test_wrong_guesses_leave_a_sliding_window():
    assert_unchanged(model("windowed"), _LOOKUP, input_ids=ROWS[2][None], **_NARROW | {"max_new_tokens": 400})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "way"), [("rotary", "assistant"), ("bart", "lookup")])
def test_in_a_queue(kind, way):
    items = [{"input_ids": tiny.token_ids(n + 2, seed=n), "max_new_tokens": 60 - 9 * n} for n in range(5)]
    guessed, expected = (
        [result.sequences.tolist() for result in generate_many(model(kind), items, batch_size=2, **_NARROW, **more)]
        for more in (_LOOKUP if way == "lookup" else assistant(kind), {})
    )
    assert guessed == expected


@pytest.mark.slow
def test_with_a_prompt_cache():
    prompt, kept = ROWS[2][None], PromptCache()
    for reused in (0, 22, 32):
        options = {"input_ids": prompt, "max_new_tokens": 10, "eos_token_id": []}
        assert_unchanged(model("rotary"), assistant("rotary") | {"prompt_cache": kept}, **options)
        assert kept.reused == reused
        prompt = jquant.generate(model("rotary"), **options).sequences


@pytest.mark.slow
@pytest.mark.parametrize(("way", "is_traced"), [("lookup", False), ("assistant", False), ("assistant", True)])
def test_in_the_accelerators_fixed_loop_and_under_jit(way, is_traced):
    ours, options = model("rotary", backend="tpu", dtype="float32"), PROMPTS | _NARROW
    expected = jquant.generate(model("rotary"), **options).sequences

    def generate(ours, other):
        return jquant.generate(ours, **options, **_LOOKUP if way == "lookup" else {"assistant_model": other}).sequences

    run = jax.jit(generate) if is_traced else generate
    np.testing.assert_array_equal(run(ours, assistant("rotary")["assistant_model"]), expected)


@pytest.mark.hub
def test_rounded_activations_do_not_set_guesses_apart():
    """They magnify the last bit, so a pass of several tokens must have the very bits of single steps."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("1 green bottle, 2 green bottles, 3", return_tensors="np")
    assert_unchanged(jquant.load(name, quantize="int8"), _LOOKUP, **prompt, max_new_tokens=60)


def test_lookup_follows_the_longest_match_in_the_source_or_the_tokens():
    tokens = np.array([[2, 3, 9, 1, 2, 3, 7, 1, 2, 3, -1], [4, 5, 6, *[-1] * 8], [8, *[-1] * 10]])
    lengths, source = (tokens >= 0).sum(1), np.array([[3, 0, -1, -1, -1], [5, 6, 1, 2, -1], [0, 0, 0, 0, -1]])
    history = History(tokens=tokens, lengths=lengths, prompt_lengths=lengths, step=0)
    guesses, matched = jax.jit(speculation.Lookup.__call__)(speculation.Lookup(count=2, size=4, source=source), history)
    assert matched.tolist() == [3, 2, 0] and guesses[:2].tolist() == [[7, 1], [1, 2]]


def test_an_assistant_must_fit():
    small = jquant.load(tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA, vocab_size=100)))
    for other, message in ((small, "share a tokenizer"), (model("bart"), "encoder"), (model("learned"), "table of 96")):
        with pytest.raises(InputError, match=message):
            jquant.generate(model("rotary"), **PROMPTS, assistant_model=other, max_new_tokens=100)
