"""A prompt's beginning is computed once, and the tokens are those of computing it every time."""

import concurrent.futures
import gc

import jax
import numpy as np
import pytest

import jquant
from jquant.errors import InputError
from jquant.generation import PromptCache, generate_many, steps
from tests import tiny
from tests.generation import models
from tests.generation.models import model, prefilled_tokens, slow, twin, watch

_OPTIONS = {"max_new_tokens": 6, "eos_token_id": [], "output_logprobs": True}


def ids(length, seed=0):
    return tiny.token_ids(length, seed=seed).tolist()


def checked(ours, prompt, kept, **options):
    """The sequence, which must be what it is without `kept`."""
    result, expected = (jquant.generate(ours, [prompt], prompt_cache=c, **_OPTIONS | options) for c in (kept, None))
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)
    return result.sequences[0].tolist()


def test_a_conversation_computes_only_what_is_new(monkeypatch):
    kept, ours = PromptCache(), model("rotary")
    first = checked(ours, ids(10), kept)
    assert kept.reused == 0
    second = checked(ours, first + ids(5, seed=1), kept)
    assert kept.reused == 15
    checked(ours, second[:12] + ids(3, seed=2), kept)
    assert kept.reused == 12
    checked(ours, second[:12], kept)
    assert kept.reused == 11
    calls = watch(monkeypatch, "prefill")
    jquant.generate(ours, [second[:12] + ids(4, seed=3)], prompt_cache=kept, **_OPTIONS)
    assert prefilled_tokens(calls) == 3


@pytest.mark.slow
def test_a_window_that_has_moved_on_is_computed_again_and_then_kept_where_prompts_part():
    kept, ours, shared, reused = PromptCache(), model("windowed"), ids(300), []
    for seed in range(1, 4):
        sequence = checked(ours, shared + ids(400, seed=seed), kept)
        reused.append(kept.reused)
    assert reused == [0, 0, 300]
    checked(ours, sequence[:-30], kept)
    assert kept.reused == len(sequence) - 31
    checked(ours, shared[:20], kept)


@pytest.mark.parametrize(("kind", "expected"), [("long", [0, 13, 0, 20, 0, 8]), slow("dynamic", [0, 13, 0, 0, 0, 0])])
def test_keys_of_other_frequencies_are_not_reused(kind, expected):
    """The context is 16. The second call's answer ends just past it, and the fifth's goes well past it."""
    kept, reused, prompt = PromptCache(), [], ids(8)
    for count in (6, 3, 4, 2):
        prompt = checked(model(kind), prompt, kept, max_new_tokens=count)
        reused.append(kept.reused)
    prompt = checked(model(kind), prompt[:10], kept, max_new_tokens=12)
    reused.append(kept.reused)
    checked(model(kind), prompt[:8] + ids(12, seed=1), kept)
    assert [*reused, kept.reused] == expected


def test_another_model_gets_nothing_and_is_not_kept_alive():
    kept = PromptCache()
    other = jquant.load(tiny.save(tiny.build("LlamaForCausalLM", seed=1, **tiny.LLAMA)))
    for ours in (other, model("rotary")):
        checked(ours, ids(10), kept)
        assert kept.reused == 0
    del other
    gc.collect()
    checked(model("rotary"), ids(10), kept)
    assert kept.reused == 9 and len(kept._entries) == 1


@pytest.mark.parametrize("has_run", [False, True])
def test_an_interrupted_call_or_a_closed_stream_leaves_it_right(has_run, monkeypatch):
    kept, ours, decode = PromptCache(), model("rotary"), steps.decode

    def interrupted(*arguments, **keywords):
        if has_run:
            decode(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(steps, "decode", interrupted)
        with pytest.raises(KeyboardInterrupt):
            jquant.generate(ours, [ids(10)], prompt_cache=kept, **_OPTIONS)
    checked(ours, ids(10), kept)
    assert kept.reused == (0 if has_run else 9)
    columns = jquant.stream(ours, [ids(12, seed=1)], prompt_cache=kept, max_new_tokens=50)
    prompt = ids(12, seed=1) + next(columns)[0].tolist()
    columns.close()
    checked(ours, prompt + ids(3), kept)
    assert kept.reused == len(prompt) - 1


def test_threads_may_share_one():
    kept, ours = PromptCache(), model("rotary")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seed: checked(ours, ids(8) + ids(4, seed=seed), kept), range(12)))


@pytest.mark.parametrize(("kind", "num_beams"), [("rotary", 1), slow("rotary", 3)])
def test_rows_share_their_beginning(kind, num_beams, monkeypatch):
    calls, kept, shared = watch(monkeypatch, "prefill"), PromptCache(), ids(70)
    given, mask = tiny.left_padded([shared + ids(length, seed=length) for length in (1, 5, 9)])
    options = {"input_ids": given, "attention_mask": mask, "max_new_tokens": 8, "num_beams": num_beams}
    expected = models.assert_matches(model(kind), twin(kind), **options)
    assert prefilled_tokens(calls) == 70 + 4 + 8
    for reused in (0, 70):
        np.testing.assert_array_equal(jquant.generate(model(kind), **options, prompt_cache=kept).sequences, expected)
        assert kept.reused == reused


def test_a_queue_shares_its_beginning(monkeypatch):
    calls = watch(monkeypatch, "prefill")
    list(generate_many(model("rotary"), [[*ids(12), 3 + n, 4, 5] for n in range(5)], batch_size=3, **_OPTIONS))
    assert prefilled_tokens(calls) == 12 + 5 * 2


def test_it_is_refused_under_jit():
    with pytest.raises(InputError, match="cannot be used under jit"):
        jax.jit(lambda: jquant.generate(model("rotary"), [[5]], prompt_cache=PromptCache()))()
