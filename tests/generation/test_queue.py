"""`generate_many` gives each prompt what it gets alone."""

import itertools

import jax
import numpy as np
import pytest

import jquant
from jquant.errors import InputError, LogitsError
from jquant.generation import generate_many
from tests import tiny
from tests.generation import models
from tests.generation.models import model, slow, twin, watch

_PROMPTS = [tiny.token_ids(length, seed=length) for length in (5, 13, 2, 9, 16, 3, 7, 12)]
_LIMITS = [9, 2, 20, 1, 5, 14, 3, 6]
_ITEMS = [{"input_ids": ids, "max_new_tokens": most} for ids, most in zip(_PROMPTS, _LIMITS, strict=True)]
_OPTIONS = {"batch_size": 3, "eos_token_id": [], "output_logprobs": True}


def assert_as_alone(ours, items, *, batch_size, **options):
    results = generate_many(ours, items, batch_size=batch_size, **options)
    for item, result in zip(items, results, strict=True):
        batched = {name: value[None] if isinstance(value, np.ndarray) else value for name, value in item.items()}
        expected = jquant.generate(ours, **options | batched)
        np.testing.assert_array_equal(result.sequences, expected.sequences)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), result, expected)


@pytest.mark.parametrize(
    ("kind", "num_beams"),
    [("rotary", 1), ("bart", 3), slow("windowed", 3)],
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_results_are_transformers_in_order(kind, num_beams):
    options = models.rules(kind) | {"num_beams": num_beams, "min_new_tokens": None, "min_length": 6}
    results = generate_many(model(kind), _ITEMS, batch_size=3 * num_beams, **options)
    for item, result in zip(_ITEMS, results, strict=True):
        expected = models.reference(twin(kind), **options | item | {"input_ids": item["input_ids"][None]})
        np.testing.assert_array_equal(result.sequences, expected.sequences)


def test_rows_are_refilled_and_prompts_read_only_as_needed(monkeypatch):
    calls, read = watch(monkeypatch, "decode"), []

    def endless():
        for item in itertools.cycle(_ITEMS):
            read.append(item)
            yield item

    results = generate_many(model("rotary"), endless(), **_OPTIONS)
    assert not read
    lengths = [result.logprobs.shape[1] for result in itertools.islice(results, 24)]
    assert lengths == _LIMITS * 3 and len(read) < 24 + 8
    # Every row has steps to take in every call.
    assert all((arguments[4] > 0).all() and len(arguments[1].lengths) == 3 for arguments, _ in calls)


def test_samples_depend_on_the_prompts_index_and_not_on_its_row():
    def sample(items, **options):
        results = generate_many(model("learned"), items, do_sample=True, **_OPTIONS | options)
        return [result.sequences[0].tolist() for result in results]

    first = sample(_ITEMS, seed=1)
    assert first == sample(_ITEMS, key=jax.random.key(1)) != sample(_ITEMS, seed=2)
    # The others move to other rows, and begin at other times.
    assert first[2:] == sample([_ITEMS[1], _ITEMS[0], *_ITEMS[2:]], seed=1)[2:]
    assert len(set(map(tuple, sample([_ITEMS[0]] * 5, seed=1)))) == 5


@pytest.mark.slow
def test_each_prompt_may_have_options_of_its_own():
    own = [{"do_sample": True, "seed": n, "temperature": 0.5 + n / 4, "num_return_sequences": 2} for n in range(5)]
    items = [item | options for item, options in zip(_ITEMS, [*own, {"max_new_tokens": 0}, {}, {}], strict=True)]
    assert_as_alone(model("learned"), items, **_OPTIONS | {"batch_size": 4})


@pytest.mark.slow
def test_prompts_cross_the_short_context_in_their_own_time():
    assert_as_alone(model("long"), _ITEMS, **_OPTIONS | {"batch_size": 4}, num_beams=2)


@pytest.mark.slow
def test_the_cache_grows_and_windows_slide():
    long = [{"input_ids": tiny.token_ids(300)}, {"input_ids": _PROMPTS[0], "max_new_tokens": 600}]
    assert_as_alone(model("windowed"), [*_ITEMS[:3], *long, *_ITEMS[3:]], **_OPTIONS)


@pytest.mark.slow
def test_a_longer_source_makes_room_for_itself():
    assert_as_alone(model("t5"), [*_ITEMS[:3], {"input_ids": tiny.token_ids(270)}, *_ITEMS[3:]], **_OPTIONS)


@pytest.mark.slow
def test_speech():
    features = models.inputs("whisper")["input_features"]
    items = [{"input_features": each, "decoder_input_ids": _PROMPTS[n]} for n, each in enumerate(features)]
    assert_as_alone(model("whisper"), items, **_OPTIONS | {"batch_size": 2})


@pytest.mark.slow
def test_the_accelerators_fixed_loop():
    assert_as_alone(model("rotary", backend="tpu", dtype="float32"), _ITEMS, **_OPTIONS)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "is empty"),
        ([[5, 6]], "no batch axis"),
        ([[5, 6], [7]], "no batch axis"),
        ("text", "not text"),
        ([131], "outside"),
        ({"a": 1}, "no option a"),
    ],
)
def test_a_bad_prompt_is_named_after_the_results_before_it(bad, message):
    results = generate_many(model("rotary"), [*_ITEMS[:4], bad, _ITEMS[0]], **_OPTIONS)
    assert len(list(itertools.islice(results, 4))) == 4
    with pytest.raises(InputError, match=f"Prompt 4: .*{message}"):
        next(results)


def test_a_failing_iterator_loses_no_result():
    results = generate_many(model("rotary"), (_ITEMS[index] for index in (0, 1, 2, 3, 99)), **_OPTIONS)
    assert len(list(itertools.islice(results, 4))) == 4
    with pytest.raises(IndexError):
        next(results)


@pytest.mark.slow
def test_logits_that_fail_name_their_prompt():
    items = [{"input_ids": ids, "suppress_tokens": [0] * 131} for ids in _PROMPTS[:2]]
    items[1]["suppress_tokens"] = list(range(131))
    with pytest.raises(LogitsError, match="Prompt 1"):
        list(generate_many(model("learned"), items))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [([], {"batch_size": 0}, "batch_size must be"), ("text", {}, "iterable"), ([], {"input_ids": [5]}, "each prompt")],
)
def test_bad_arguments_are_refused_at_once(prompts, options, message):
    with pytest.raises(InputError, match=message):
        generate_many(model("rotary"), prompts, **options)


def test_no_prompts():
    assert not list(generate_many(model("rotary"), []))
