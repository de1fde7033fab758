import jax
import numpy as np
import pytest
import scipy.stats
import torch

import jquant
from tests.generation.models import PROMPTS, ROWS, assert_matches, inputs, model, plain, reference, slow, twin

_DRAWS = 4000


def sampled(**options):
    return np.asarray(
        jquant.generate(model("learned"), **PROMPTS, do_sample=True, max_new_tokens=12, **options).sequences
    )


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 0, "temperature": 0.6},
        {"top_k": 7},
        {"top_k": 0, "top_p": 0.7},
        {"top_k": 0, "min_p": 0.2},
        {"top_k": 30, "temperature": 1.4, "top_p": 0.8, "min_p": 0.15, "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_draws_follow_transformers_distribution(options):
    options = options | {"input_ids": ROWS[1][None], "do_sample": True, "max_new_tokens": 1}
    probabilities = reference(twin("learned"), **options).scores[0][0].double().softmax(-1).numpy()
    calls = [jquant.generate(model("learned"), **options, num_return_sequences=_DRAWS // 8, seed=n) for n in range(8)]
    counts = np.bincount(np.concatenate([call.sequences for call in calls])[:, -1], minlength=len(probabilities))
    expected = probabilities * _DRAWS
    assert not counts[expected == 0].any()
    # The test needs a few draws in each class, so rare tokens join the commonest.
    classes = np.where(expected < 5, expected.argmax(), np.arange(len(expected)))
    counts, expected = np.bincount(classes, counts), np.bincount(classes, expected)
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_a_seed_or_key_repeats_and_no_seed_does_not():
    first = sampled(seed=3)
    for same in ({"seed": 3}, {"key": jax.random.key(3)}, {"key": jax.random.PRNGKey(3)}):
        np.testing.assert_array_equal(sampled(**same), first)
    assert not np.array_equal(sampled(seed=4), first)
    assert not np.array_equal(sampled(), sampled())


def test_steps_draw_independently():
    def flat(history, logits):
        return logits * 0

    tokens = sampled(seed=0, top_k=0, logits_processor=[flat], eos_token_id=[])[:, 13:]
    assert len(np.unique(tokens)) > 25


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 1e-45}, slow({"top_k": 1}), slow({"top_p": 0}), slow({"min_p": 1})],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(options):
    assert sampled(**options)[:, 13:].tolist() == plain("learned")


@pytest.mark.parametrize("kind", [slow("learned"), "bart"])
def test_samples_of_one_prompt_are_adjacent(kind):
    options = inputs(kind) | {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 12, "seed": 0}
    narrow = jquant.generate(model(kind), **options, temperature=1e-6).sequences
    np.testing.assert_array_equal(narrow[:, -12:], np.repeat(plain(kind), 2, axis=0))
    assert len(np.unique(jquant.generate(model(kind), **options).sequences, axis=0)) == 6


@pytest.mark.slow
def test_logprobs_come_before_temperature():
    options = {"do_sample": True, "temperature": 0.5, "top_k": 5, "seed": 0, "eos_token_id": [], "max_new_tokens": 6}
    result = jquant.generate(model("learned"), ROWS[1][None], **options, output_logprobs=True)
    tokens = np.asarray(result.sequences)
    logprobs = twin("learned")(torch.tensor(tokens)).logits[0].log_softmax(-1).numpy()
    np.testing.assert_allclose(result.logprobs[0], logprobs[np.arange(4, 10), tokens[0, 5:]], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("learned", {"top_k": 1}),
        slow("bart", {"top_p": 0.01, "renormalize_logits": True}),
        slow("rotary", {"min_p": 1.0}),
    ],
)
def test_sampled_beams_without_a_choice_are_transformers(kind, options):
    """Each beam keeps two tokens, and twice as many candidates as beams are drawn."""
    beams = {"do_sample": True, "num_beams": 2, "num_return_sequences": 2, "temperature": 0.7, "max_new_tokens": 8}
    assert_matches(model(kind), twin(kind), **inputs(kind), **beams, **options)


@pytest.mark.slow
def test_sampled_beams_follow_transformers_distribution():
    options = {"do_sample": True, "num_beams": 2, "top_k": 12, "temperature": 1.5, "max_new_tokens": 2}
    options |= {"input_ids": np.tile(ROWS[1], (1000, 1))}
    torch.manual_seed(0)
    both = [jquant.generate(model("learned"), **options, seed=0), reference(twin("learned"), **options)]
    scores = [np.round(np.asarray(each.sequences_scores), 3) for each in both]
    assert len(np.unique(scores[0])) > 10 and scipy.stats.ks_2samp(*scores).pvalue > 1e-2
