"""Each option, alone and combined, gives transformers' tokens."""

import warnings

import jax
import numpy as np
import pytest
import torch
import transformers

import jquant
from tests import tiny
from tests.generation import models
from tests.generation.models import IDS, PROMPTS, ROWS, assert_matches, model, plain, reference, slow, twin


def check(kind, **options):
    return assert_matches(model(kind), twin(kind), **models.inputs(kind) | options)


def alone(kind):
    """For each option: the settings without it, and the value that changes their result."""
    first, second, third = plain(kind)
    short, long, ending = {"max_new_tokens": 12}, {"max_new_tokens": 40}, {"eos_token_id": models.ends(kind)}
    beams = short | ending | {"num_beams": 3}
    return {
        "max_length": ({}, 17),
        "eos_token_id": (short, models.ends(kind)),
        "pad_token_id": (short | ending, 5),
        "min_new_tokens": (short | ending, 3),
        "min_length": (short | ending, 18),
        "repetition_penalty": (long, 1.7),
        "no_repeat_ngram_size": (long, 2),
        "bad_words_ids": (short, [[first[1]], second[2:4], third[4:7], [5, third[1]], [2]]),
        "suppress_tokens": (short, [first[3], second[5]]),
        "begin_suppress_tokens": (short, [first[0], second[3]]),
        "forced_eos_token_id": (short, [8, 4]),
        "num_beams": (short, 3),
        "length_penalty": (beams, -1.0),
        "num_return_sequences": (beams, 2),
    }


OPTIONS = [
    *("max_length", "eos_token_id", "pad_token_id", "min_new_tokens", "min_length", "repetition_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"),
    *("num_beams", "length_penalty", "num_return_sequences"),
]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default", "ignore:Unfeasible length")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("learned", name) for name in OPTIONS),
        *(slow("bart", name) for name in OPTIONS),
        # No option sees the positions, so these kinds get a long run and beams here, and the rest combined below.
        *(slow(kind, name) for kind in ("rotary", "alibi", "windowed") for name in ("repetition_penalty", "num_beams")),
    ],
)
def test_option_alone(kind, name):
    base, value = alone(kind)[name]
    changed = check(kind, **base, **{name: value})
    assert not np.array_equal(changed, reference(twin(kind), **models.inputs(kind), **base).sequences)


@pytest.mark.parametrize("kind", ["rotary", "alibi", "windowed", "bart", *map(slow, ("learned", "t5", "whisper"))])
def test_options_combined(kind):
    check(kind, **models.rules(kind))


@pytest.mark.parametrize("kind", ["rotary", "bart", *map(slow, ("alibi", "windowed", "learned", "t5", "whisper"))])
def test_options_combined_with_beams(kind):
    check(kind, **models.rules(kind), num_beams=3, num_return_sequences=2, length_penalty=2.0)


@pytest.mark.parametrize("early_stopping", [False, True, slow("never")])
def test_beams_stop_as_in_transformers(early_stopping):
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 30, "early_stopping": early_stopping}
    results = set()
    for length_penalty in (-0.5, 0.0, 1.0, 2.0):
        for ends in np.reshape(plain("learned"), (-1, 3))[::3].tolist():
            results.add(check("learned", **options, length_penalty=length_penalty, eos_token_id=ends).tobytes())
    assert len(results) > 8


@pytest.mark.parametrize("beams", [1, slow(3)])
def test_logprobs_are_the_transition_scores(beams):
    options = PROMPTS | models.rules("learned") | {"num_beams": beams, "renormalize_logits": True}
    result, expected = (
        jquant.generate(model("learned"), **options, output_logprobs=True),
        reference(twin("learned"), **options),
    )
    scores = twin("learned").compute_transition_scores(
        expected.sequences, expected.scores, expected.get("beam_indices")
    )
    is_end = np.isin(expected.sequences[:, IDS.shape[1] :], options["eos_token_id"])
    after_end = is_end.cumsum(1) > is_end
    assert after_end.any()
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    np.testing.assert_allclose(result.logprobs, np.where(after_end, 0, scores), atol=1e-4)


def test_checkpoint_settings_are_the_defaults():
    options = models.rules("bart") | {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0}
    result = jquant.generate(models.with_defaults(model("bart"), **options), **models.inputs("bart"))
    np.testing.assert_array_equal(result.sequences, check("bart", **options))


def test_a_caller_overrides_and_switches_off_the_checkpoints_settings():
    configured = models.with_defaults(model("learned"), max_new_tokens=3, suppress_tokens=plain("learned")[0])
    result = jquant.generate(configured, **PROMPTS, max_length=25, suppress_tokens=[], top_k=None)
    assert result.sequences[:, 13:].tolist() == plain("learned")


@pytest.mark.parametrize("kind", ["rotary", *map(slow, ("learned", "alibi", "windowed"))])
@pytest.mark.parametrize("pad", [0, 2, tiny.VOCABULARY + 5])
def test_padded_rows_equal_solo_runs(kind, pad):
    """Whatever id the padding has, and on whichever side, no option counts it as a token."""
    options = models.rules(kind) | {"pad_token_id": pad}
    del options["forced_bos_token_id"]
    left, mask = tiny.left_padded(ROWS, pad)
    right = np.array([np.roll(padded, len(row)) for padded, row in zip(left, ROWS, strict=True)])
    for ids, row_mask in ((left, mask), (right, mask[:, ::-1])):
        sequences = jquant.generate(model(kind), ids, row_mask, **options).sequences.tolist()
        for padded, row, sequence in zip(ids.tolist(), ROWS, sequences, strict=True):
            solo = reference(twin(kind), input_ids=row[None], **options).sequences[0, len(row) :].tolist()
            assert sequence == padded + solo + [pad] * (len(sequence) - len(padded) - len(solo))


def test_the_padding_id_stands_in_for_a_mask():
    sequences = assert_matches(model("learned"), twin("learned"), input_ids=IDS, max_new_tokens=12)
    assert sequences[:, 13:].tolist() == plain("learned")


@pytest.mark.slow
def test_a_forced_first_token_alone():
    assert (check("bart", forced_bos_token_id=9, max_new_tokens=6)[:, 1] == 9).all()


def test_decoder_start_and_prefixes():
    assert (check("bart", decoder_start_token_id=11, max_new_tokens=6)[:, 0] == 11).all()
    prefix = tiny.token_ids(3, 4)
    without_start = check("bart", decoder_input_ids=prefix, max_new_tokens=6)
    assert without_start.shape == (3, 11)
    np.testing.assert_array_equal(
        check("bart", decoder_input_ids=without_start[:, :5], max_new_tokens=6), without_start
    )


def test_padded_decoder_prefixes_equal_solo_runs():
    prefixes = [[1], [1, 20, 30], [1, 40]]
    ids, mask = tiny.left_padded(prefixes)
    result = jquant.generate(model("bart"), **PROMPTS, decoder_input_ids=ids, decoder_attention_mask=mask, max_length=9)
    for source, prefix, sequence in zip(ROWS, prefixes, result.sequences.tolist(), strict=True):
        solo = reference(twin("bart"), input_ids=source[None], decoder_input_ids=np.array([prefix]), max_new_tokens=6)
        assert sequence[3 - len(prefix) :] == solo.sequences[0].tolist()


def test_encoder_outputs_stand_in_for_the_source():
    source = models.inputs("bart")
    encoded = model("bart").encode(**source)
    for mask in (None, source["attention_mask"]):
        result = jquant.generate(model("bart"), attention_mask=mask, encoder_outputs=encoded, max_new_tokens=12)
        assert result.sequences[:, 1:].tolist() == plain("bart")


def test_a_speech_prefix_gets_no_start_token():
    sequences = check("whisper", decoder_input_ids=tiny.token_ids(3, 4), max_new_tokens=8)
    assert sequences.shape == (3, 12)


@pytest.mark.parametrize("num_beams", [3, slow(1)])
def test_a_banned_padding_token_never_appears(num_beams):
    """Marian's padding token can have the largest logit."""
    # Marian's table of positions is computed on loading, not saved.
    theirs = transformers.MarianMTModel.from_pretrained(tiny.save(twin("marian"))).requires_grad_(False)
    theirs.final_logits_bias[0, 0] = 8
    options = models.inputs("marian") | {"num_beams": num_beams, "max_new_tokens": 12}
    assert (reference(theirs, **options).sequences[:, 1:-1] == 0).all()
    theirs.generation_config.update(bad_words_ids=[[0]], renormalize_logits=True)
    assert (assert_matches(jquant.load(tiny.save(theirs)), theirs, **options)[:, 1:] != 0).all()


def uncached(theirs, row, count):
    tokens = row.tolist()
    for _ in range(count):
        tokens.append(int(theirs(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(row) :]


def test_crossing_the_short_context_equals_decoding_without_a_cache():
    """The context is 16: rows cross it at different steps, with their last prompt token, or never."""
    rows = [tiny.token_ids(length, seed=length) for length in (12, 16, 17, 2)]
    ids, mask = tiny.left_padded(rows)
    expected = [uncached(twin("long"), row, 12) for row in rows]
    options = {"max_new_tokens": 12, "eos_token_id": []}
    assert jquant.generate(model("long"), ids, mask, **options).sequences[:, 17:].tolist() == expected
    traced = jax.jit(lambda *arguments: jquant.generate(*arguments, **options))(model("long"), ids, mask)
    assert traced.sequences[:, 17:].tolist() == expected
    stale = reference(twin("long"), input_ids=rows[0][None], max_new_tokens=12)
    assert stale.sequences[0, 12:].tolist() != expected[0]


@pytest.mark.slow
def test_beams_cross_the_short_context():
    options = {"input_ids": tiny.token_ids(1, 12), "num_beams": 3, "max_new_tokens": 12}
    assert_matches(model("long"), twin("long"), **options, use_cache=False)


@pytest.mark.hub
def test_bart_large_cnn_with_its_own_settings():
    name = "facebook/bart-large-cnn"
    article = (
        "The town council voted on Tuesday to close the old stone bridge to cars for at least two years. Engineers "
        "found deep cracks in three of its five arches after the spring floods, and warned that lorries could bring "
        "it down. Repairs are expected to cost twelve million pounds, half of which will come from the government. "
        "Shopkeepers on the east bank fear losing customers, since the nearest other crossing is nine miles away. "
        "The mayor promised a free ferry from June, and said that walkers and cyclists could still use the bridge."
    )
    source = dict(transformers.AutoTokenizer.from_pretrained(name)([article], return_tensors="np"))
    expected = reference(transformers.AutoModelForSeq2SeqLM.from_pretrained(name), **source)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The checkpoint's generation settings")
        result = jquant.generate(jquant.load(name), **source)
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    np.testing.assert_allclose(result.sequences_scores, expected.sequences_scores, rtol=1e-3)
