"""The arguments of a model's call."""

import jax
import numpy as np
import pytest
import torch

import jquant
from jquant.errors import InputError
from tests import tiny
from tests.families import harness
from tests.families.cases import FAMILIES
from tests.families.harness import LENGTH, MASK


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def embeddings(seed):
    return np.random.default_rng(seed).standard_normal((len(MASK), LENGTH, 64), np.float32) / 4


def assert_states_match(ours, theirs, mask):
    for state, *rows in zip(ours, *theirs, strict=True):
        harness.assert_close(np.asarray(state)[mask == 1], np.concatenate([row[0] for row in rows]))


@pytest.mark.parametrize("name", ["gemma", "roberta", *slow("distilbert", "gpt2", "gptj", "opt")])
def test_embeddings_positions_types_and_hidden_states(name):
    reference, folder = harness.family(name)
    inputs = {
        "inputs_embeds": embeddings(0),
        "attention_mask": MASK,
        "position_ids": np.tile(np.arange(9, 9 + LENGTH), (3, 1)),
    }
    if "bert" in name or "gpt" in name:
        inputs["token_type_ids"] = tiny.token_ids(3, LENGTH) % 2
    output = jquant.load(folder)(**inputs, output_hidden_states=True)
    outputs = harness.alone(reference, inputs, output_hidden_states=True)
    assert_states_match([output.logits], [[each.logits] for each in outputs], MASK)
    assert_states_match(output.hidden_states, [each.hidden_states for each in outputs], MASK)


@pytest.mark.parametrize("name", ["marian", *slow("bart", "t5")])
def test_embeddings_and_hidden_states_of_both_stacks(name):
    reference, folder = harness.checkpoint(FAMILIES[name].switched(scale_embedding=True))
    inputs = {"inputs_embeds": embeddings(0), "decoder_inputs_embeds": embeddings(1)}
    inputs |= {"attention_mask": MASK, "decoder_attention_mask": MASK[::-1]}
    output = jquant.load(folder)(**inputs, output_hidden_states=True)
    outputs = harness.alone(reference, inputs, output_hidden_states=True)
    assert_states_match(output.encoder_hidden_states, [each.encoder_hidden_states for each in outputs], MASK)
    assert_states_match(output.decoder_hidden_states, [each.decoder_hidden_states for each in outputs], MASK[::-1])


def test_the_encoder_alone():
    reference, folder = harness.family("bart")
    model, inputs = jquant.load(folder), harness.batch(reference.config)
    source = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    encoded = model.encode(**source)
    expected = harness.expected(reference.get_encoder(), source, "last_hidden_state")
    harness.assert_close(harness.real(encoded, "last_hidden_state"), expected)
    output = model(encoder_outputs=encoded, **{name: inputs[name] for name in inputs if name not in source})
    harness.assert_close(harness.real(output), harness.expected(reference, inputs))


def test_cross_attentions_of_all_heads_or_some():
    reference, folder = harness.checkpoint(FAMILIES["bart"].switched(decoder_layers=2))
    model, inputs, pairs = jquant.load(folder), harness.batch(reference.config), [[1, 2], [0, 3]]
    every = model(**inputs, output_cross_attentions=True).cross_attentions
    for row, output in enumerate(harness.alone(reference, inputs, output_attentions=True)):
        for ours, theirs in zip(every, output.cross_attentions, strict=True):
            harness.assert_close(np.asarray(ours)[row][:, MASK[::-1][row] == 1][..., MASK[row] == 1], theirs[0])
    some = model(**inputs, output_cross_attentions=pairs).cross_attentions
    harness.assert_close(some, [np.asarray(every[layer])[:, head] for layer, head in pairs])


@pytest.mark.slow
def test_cross_attentions_from_an_int8_cache():
    reference, folder = harness.family("whisper")
    model, ids = jquant.load(folder), tiny.token_ids(3, 4)
    features = harness.batch(reference.config)["input_features"]
    cache = model.init_cache(3, 16, encoder_outputs=model.encode(input_features=features), dtype="int8")
    (weights,) = model(decoder_input_ids=ids, past_key_values=cache, output_cross_attentions=True).cross_attentions
    expected = harness.run(reference, input_features=features, decoder_input_ids=ids, output_attentions=True)
    np.testing.assert_allclose(weights, expected.cross_attentions[0], atol=0.03)


@pytest.mark.parametrize("name", ["mixtral", *slow("gemma2", "bloom", "umt5")])
def test_one_token_at_a_time(name):
    reference, folder = harness.family(name)
    inputs = harness.batch(reference.config)
    harness.assert_close(harness.cached_logits(jquant.load(folder), inputs, 1), harness.expected(reference, inputs))


def test_inside_jit_with_only_the_last_logits():
    reference, folder = harness.family("llama")
    ids = tiny.token_ids(3, LENGTH)
    logits = jax.jit(lambda model, ids: model(ids, logits_to_keep=1).logits)(jquant.load(folder), ids)
    harness.assert_close(logits, reference(torch.tensor(ids)).logits[:, -1:])


IDS, SAMPLES = np.array([[5, 6, 7]]), np.zeros((1, 100), np.float32)
MISTAKES = [
    ("llama", {}, "either input_ids or inputs_embeds"),
    ("llama", {"input_ids": IDS, "inputs_embeds": embeddings(0)}, "either input_ids or inputs_embeds"),
    ("llama", {"input_ids": IDS[0]}, r"expected \[batch, length\]"),
    ("llama", {"input_ids": [[1, 2], [3]]}, "differ in length"),
    ("llama", {"input_ids": IDS[:, :0]}, "empty"),
    ("llama", {"input_ids": IDS / 2}, "dtype"),
    ("llama", {"input_ids": IDS + 200}, "outside the vocabulary"),
    ("llama", {"input_ids": -IDS}, "outside the vocabulary"),
    ("llama", {"inputs_embeds": embeddings(0)[..., :8]}, "64"),
    ("llama", {"input_ids": IDS, "attention_mask": [[1, 1]]}, "attention_mask has shape"),
    ("llama", {"input_ids": IDS, "attention_mask": [[0, 0, 0]]}, "all zeros"),
    ("llama", {"input_ids": IDS, "attention_mask": [[1, 2, 1]]}, "only 1"),
    ("llama", {"input_ids": IDS, "token_type_ids": [[0, 1, 1]]}, "token types"),
    ("llama", {"input_ids": IDS, "decoder_input_ids": IDS}, "Only encoder-decoder"),
    ("llama", {"input_ids": IDS, "output_cross_attentions": True}, "Only encoder-decoder"),
    ("llama", {"input_ids": IDS, "logits_to_keep": -1}, "logits_to_keep"),
    ("llama", {"input_values": SAMPLES}, "text model"),
    ("gpt2", {"input_ids": tiny.token_ids(1, 33)}, "position table of 32"),
    ("gpt2", {"input_ids": IDS, "position_ids": [[0, 1, 32]]}, "outside the position table"),
    ("roberta", {"input_ids": tiny.token_ids(1, 31)}, "position table of 30"),
    ("bert", {"input_ids": IDS, "token_type_ids": [[0, 1, 2]]}, "token types"),
    ("t5", {"input_ids": IDS}, "decoder_input_ids"),
    ("bart", {"inputs_embeds": embeddings(0)}, "decoder_input_ids"),
    ("t5", {"input_ids": IDS, "decoder_input_ids": [[0], [0]]}, "rows"),
    ("t5", {"input_ids": IDS, "decoder_input_ids": IDS, "output_cross_attentions": [(0, 4)]}, "4 heads"),
    ("t5", {"input_ids": IDS, "decoder_input_ids": IDS, "output_cross_attentions": (0, 1)}, "pairs"),
    ("whisper", {"input_ids": IDS}, "speech model"),
    ("whisper", {"input_features": np.zeros((1, 16, 20), np.float32)}, r"\[batch, 16, 24\]"),
    ("wav2vec2", {"input_features": SAMPLES}, "takes input_values"),
    ("wav2vec2", {"input_values": SAMPLES[:, :19]}, "at least 20"),
    ("wav2vec2", {"input_values": SAMPLES, "attention_mask": [[0] + [1] * 99]}, "on the right"),
]


@pytest.mark.parametrize(("name", "inputs", "message"), MISTAKES, ids=[f"{m[0]}-{m[2]}" for m in MISTAKES])
def test_mistakes(name, inputs, message):
    with pytest.raises(InputError, match=message):
        jquant.load(harness.family(name)[1])(**inputs)


def test_mistakes_with_caches_and_encoders():
    llama, bert, t5 = (jquant.load(harness.family(name)[1]) for name in ("llama", "bert", "t5"))
    cache = llama.init_cache(3, 16)
    for call, message in [
        (lambda: llama(tiny.token_ids(3, 17), past_key_values=cache), "do not fit"),
        (lambda: llama(IDS, past_key_values=cache), "3 sequences"),
        (lambda: llama(IDS, past_key_values=()), "init_cache"),
        (lambda: llama.init_cache(1, 0), "positive"),
        (lambda: llama.init_cache(1, 8, dtype="int32"), "int32"),
        (lambda: llama.encode(IDS), "no encoder"),
        (lambda: bert.init_cache(1, 8), "no cache"),
        (lambda: bert(IDS, past_key_values=cache), "no past_key_values"),
        (lambda: t5.init_cache(1, 8), "encoder_outputs"),
        (lambda: t5(decoder_input_ids=IDS, encoder_outputs=(embeddings(0),)), "model.encode"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
