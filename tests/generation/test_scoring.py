"""`score` against transformers' logits for each pair alone."""

import numpy as np
import pytest
import torch

import jquant
from jquant.errors import InputError, LogitsError
from jquant.generation import scoring
from jquant.generation.scoring import score
from tests import tiny
from tests.generation import models
from tests.generation.models import model, slow, twin


def ids(length, seed=0):
    return tiny.token_ids(length, seed=seed).tolist()


def expected_logprobs(theirs, prompt, continuation):
    inputs = prompt if isinstance(prompt, dict) else {"input_ids": prompt}
    if theirs.config.is_encoder_decoder:
        prefix = inputs.get("decoder_input_ids", [theirs.config.decoder_start_token_id])
        inputs = inputs | {"decoder_input_ids": prefix + continuation[:-1]}
    else:
        inputs = {"input_ids": prompt + continuation[:-1]}
    logits = theirs(**{name: torch.tensor(values)[None] for name, values in inputs.items()}).logits
    return logits[0, -len(continuation) :].log_softmax(-1).numpy()


def assert_scores(kind, prompts, continuations, **options):
    results = score(model(kind), prompts, continuations, **options)
    for prompt, continuation, result in zip(prompts, continuations, results, strict=True):
        expected = expected_logprobs(twin(kind), prompt, continuation)
        np.testing.assert_allclose(result.logprobs, expected[range(len(continuation)), continuation], atol=2e-4)
        np.testing.assert_array_equal(result.is_greedy, expected.argmax(1) == continuation)
        assert result.total == pytest.approx(result.logprobs.sum(), rel=1e-5)
    return results


@pytest.mark.parametrize("kind", ["rotary", *map(slow, ("bart", "t5", "long"))])
def test_scores_are_transformers(kind):
    greedy = int(expected_logprobs(twin(kind), ids(9), [0]).argmax())
    # With `long`, the continuations of one prompt fall on both sides of the original context.
    prompts = [ids(9), ids(1, 1), ids(9), ids(9), ids(14, 2), ids(9), ids(9), ids(3, 3)]
    continuations = [[greedy], ids(3, 4), ids(16, 5), [7], ids(2, 6), ids(5, 7), [greedy, 9], [4]]
    results = assert_scores(kind, prompts, continuations, batch_size=2)
    assert results[0].is_greedy.all() and not results[2].is_greedy.all()


@pytest.mark.slow
def test_speech_and_a_decoder_prefix():
    features = models.inputs("whisper")["input_features"]
    prompts = [{"input_features": features[row], "decoder_input_ids": [1, 8, 9][: row + 1]} for row in (2, 0, 2, 1)]
    assert_scores("whisper", prompts, [ids(4, seed) for seed in range(4)])


@pytest.mark.slow
def test_a_shared_prompt_is_read_once_and_long_texts_in_chunks(monkeypatch):
    read, counts = scoring._read, []

    def counting(ours, cache, chunk, present, lengths):
        counts.append((chunk.size, present.sum()))
        return read(ours, cache, chunk, present, lengths)

    monkeypatch.setattr(scoring, "_read", counting)
    continuations = [ids(300, seed) for seed in range(4)]
    assert_scores("windowed", [ids(700, 9)] * 4, continuations)
    assert sum(present for _, present in counts) == 699 + 4 * 300 and max(size for size, _ in counts) <= 256


def test_one_prompt_serves_all_and_an_empty_continuation_is_certain():
    empty, first, second = score(model("rotary"), [np.array(ids(9))], [[], ids(16, 5), ids(16, 5)[:4]])
    assert empty.total == 0 and empty.logprobs.shape == (0,)
    np.testing.assert_allclose(second.logprobs, first.logprobs[:4], atol=1e-4)
    assert score(model("rotary"), [], []) == []


@pytest.mark.slow
def test_logits_that_are_not_finite_are_an_error():
    broken = tiny.edited(tiny.llama()[1], tensors=lambda content: content["model.norm.weight"].fill(np.inf))
    with pytest.raises(LogitsError, match="continuation 0"):
        score(jquant.load(broken), [ids(1)], [ids(2)])


@pytest.mark.slow
def test_another_tokens_overflow_is_an_error_too():
    def enlarge(content):
        content["model.norm.weight"].fill(100)
        content["lm_head.weight"][:2] = np.array([[6e4], [-6e4]])

    broken = jquant.load(tiny.edited(tiny.llama()[1], tensors=enlarge), dtype="float16")
    logits = np.asarray(broken([[4]]).logits)[0, 0]
    assert np.isinf(logits[:2]).all() and np.isfinite(logits[2:]).all()
    with pytest.raises(LogitsError, match="continuation 0"):
        score(broken, [[4]], [[5]])


@pytest.mark.parametrize(
    ("kind", "prompts", "continuations", "message"),
    [
        ("rotary", None, [[4]], "must each be a list"),
        ("rotary", [[]], [[4]], "Prompt 0 is empty"),
        ("rotary", [4, 5], [[4], [5]], "Prompt 0 must be a list of token ids"),
        ("rotary", [[4]], ["text"], "Continuation 0 must be a list of token ids"),
        ("rotary", [[4]], [[5], [5, 999]], "Continuation 1: .*999"),
        ("rotary", [[4], [5]], [[4]] * 3, "2 prompts for 3 continuations"),
        ("rotary", [{"input_ids": [4], "decoder_input_ids": [4]}], [[4]], "takes input_ids"),
        ("learned", [[4] * 90], [[4] * 8], "Continuation 0 with its prompt has a length of 97"),
        ("bart", [{"input_ids": [4], "decoder_input_ids": []}], [[4]], "at least one token"),
    ],
)
def test_mistakes(kind, prompts, continuations, message):
    with pytest.raises(InputError, match=message):
        score(model(kind), prompts, continuations)
