"""Streaming, processors, limits, threads and interrupts."""

import concurrent.futures
import dataclasses
import signal
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.generation import PromptCache, buckets, drivers, steps
from tests import tiny
from tests.generation import models
from tests.generation.models import PROMPTS, ROWS, assert_matches, model, plain, slow, twin


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rotary", {}),
        ("bart", {}),
        ("rotary", {"do_sample": True, "seed": 1}),
        ("bart", {"num_beams": 3, "num_return_sequences": 2}),
    ],
)
def test_stream_equals_generate(kind, options):
    options = models.inputs(kind) | models.rules(kind) | options
    chunks = list(jquant.stream(model(kind), **options))
    sequences = jquant.generate(model(kind), **options).sequences
    np.testing.assert_array_equal(np.concatenate(chunks, axis=1), sequences[:, 1 if kind == "bart" else 13 :])
    assert len(chunks) == 1 if "num_beams" in options else len(chunks) > 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counting:
    """Allows only the token that is `stride` above the last."""

    stride: int

    def __call__(self, history, logits):
        return jnp.where(jnp.arange(logits.shape[1]) == (history.last(1) + self.stride) % 131, logits, -jnp.inf)


@pytest.mark.parametrize("num_beams", [1, slow(3)])
def test_a_pytree_processor(num_beams):
    for stride in (1, 5):
        options = {"max_new_tokens": 4, "eos_token_id": [], "num_beams": num_beams}
        sequences = jquant.generate(
            model("learned"), **PROMPTS, **options, logits_processor=[Counting(stride)]
        ).sequences
        np.testing.assert_array_equal(sequences[:, 12:], (models.IDS[:, -1:] + stride * np.arange(5)) % 131)


def test_what_a_processor_sees():
    seen = []

    def record(history, logits):
        jax.debug.callback(lambda *arrays: seen.append(arrays), history, history.is_new, history.last(4), logits)
        return logits

    jquant.generate(model("learned"), **PROMPTS, max_new_tokens=3, suppress_tokens=[0], logits_processor=[record])
    jax.effects_barrier()
    history, is_new, last, logits = jax.device_get(seen[2])
    assert history.step == 2 and np.isneginf(logits[:, 0]).all()
    for index, (row, new) in enumerate(zip(ROWS, plain("learned"), strict=True)):
        tokens = [*row, *new[:2]]
        assert history.lengths[index] == len(tokens)
        assert history.tokens[index].tolist() == tokens + [-1] * (history.tokens.shape[1] - len(tokens))
        assert history.tokens[index][is_new[index]].tolist() == new[:2]
        assert last[index].tolist() == [-1, *tokens][-4:]


def test_the_default_is_20_new_tokens():
    assert jquant.generate(model("learned"), **PROMPTS, eos_token_id=[]).sequences.shape == (3, 33)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_no_new_tokens(num_beams):
    options = PROMPTS | {"max_new_tokens": 0, "num_beams": num_beams}
    np.testing.assert_array_equal(jquant.generate(model("learned"), **options).sequences, models.IDS)
    assert sum(chunk.size for chunk in jquant.stream(model("learned"), **options)) == 0


@pytest.mark.parametrize("settings", [{}, {"max_length": 500}, {"max_new_tokens": 500}, {"min_length": 500}], ids=str)
def test_a_limit_that_the_caller_did_not_set_is_clipped(settings):
    options = {"input_ids": tiny.token_ids(3, 90), "eos_token_id": 2, "forced_eos_token_id": 2}
    expected = assert_matches(model("learned"), twin("learned"), **options, max_length=96)
    assert expected.shape[1] == 96
    result = jquant.generate(models.with_defaults(model("learned"), **settings), **options)
    np.testing.assert_array_equal(result.sequences, expected)


def test_threads_share_a_model():
    def run(seed):
        options = {"do_sample": True, "seed": seed, "max_new_tokens": 100, "eos_token_id": []}
        return jquant.generate(ours, tiny.token_ids(3, 5 + seed, seed=seed), **options).sequences.tolist()

    ours = model("rotary")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, range(12)))
    assert together == [run(seed) for seed in range(12)]


@pytest.mark.parametrize("seconds_per_step", [0.02, 0.7])
def test_calls_are_short_enough_to_interrupt(seconds_per_step, monkeypatch):
    """On a clock that only the steps advance."""
    decode, durations = steps.decode, []

    def slow_decode(weights, cache, progress, search, stop, **keywords):
        durations.append((int(stop) - int(progress.history.step)) * seconds_per_step)
        if len(durations) == 5:
            signal.raise_signal(signal.SIGINT)
        return decode(weights, cache, progress, search, stop, **keywords)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(steps, "decode", slow_decode)
        patch.setattr(drivers, "time", types.SimpleNamespace(perf_counter=lambda: sum(durations)))
        try:
            with pytest.raises(KeyboardInterrupt):
                jquant.generate(model("rotary"), **PROMPTS, max_new_tokens=10**6, eos_token_id=[])
        finally:
            signal.signal(signal.SIGINT, previous)
    assert 0.1 < max(durations) < 1
    assert jquant.generate(model("rotary"), **PROMPTS, max_new_tokens=12).sequences[:, 13:].tolist() == plain("rotary")


def test_an_accelerator_gets_its_next_call_before_the_last_is_read(monkeypatch):
    ours, calls = model("rotary", backend="tpu", dtype="float32"), models.watch(monkeypatch, "decode")
    chunks = jquant.stream(ours, **PROMPTS, max_new_tokens=20, eos_token_id=[])
    seen = [(chunk.shape[1], len(calls)) for chunk in chunks]
    assert seen == [(8, 2), (8, 3), (4, 3)]


@pytest.mark.slow
def test_with_calls_that_run_ahead_the_cache_grows_and_stays_fit_for_reuse():
    ours, kept = model("rotary", backend="tpu", dtype="float32"), PromptCache()
    options = {"eos_token_id": [], "output_logprobs": True}
    assert_matches(ours, twin("rotary"), **PROMPTS, max_new_tokens=70, min_new_tokens=70, num_beams=3)
    chunks = jquant.stream(ours, ROWS[1][None], max_new_tokens=40, eos_token_id=[], prompt_cache=kept)
    prompt = [[*ROWS[1], *next(chunks)[0], 5, 6]]
    chunks.close()
    result, expected = (jquant.generate(ours, prompt, prompt_cache=each, **options) for each in (kept, None))
    assert kept.reused == len(ROWS[1]) + 7
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)


def test_a_call_that_runs_past_a_growing_rotations_context_spoils_no_earlier_keys(monkeypatch):
    monkeypatch.setattr(buckets, "is_accelerator", lambda _: True)
    ours, kept = model("dynamic"), PromptCache()
    chunks = jquant.stream(ours, [[3, 4, 5]], max_new_tokens=40, eos_token_id=[], prompt_cache=kept)
    prompt = [[3, 4, 5, *next(chunks)[0], 5, 6]]
    chunks.close()
    options = {"max_new_tokens": 2, "output_logprobs": True}
    result, expected = (jquant.generate(ours, prompt, prompt_cache=each, **options) for each in (kept, None))
    assert kept.reused == 10
    np.testing.assert_allclose(result.logprobs, expected.logprobs, atol=1e-4)
