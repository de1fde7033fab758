"""What is compiled, how often, and what it does with the cache."""

import contextlib
import re

import jax
import numpy as np
import pytest

import jquant
from jquant.generation import speculation, steps
from tests import tiny
from tests.generation import models
from tests.generation.models import IDS, MASK, PROMPTS, assert_matches, model, plain, slow, twin, watch


def largest_constant(program, /, *arguments, **keywords):
    """In characters. By default JAX keeps large constants out of the text, which would hide captured weights."""
    limit = "jax_embedded_constants_max_bytes"
    before = jax.config.values[limit]
    jax.config.update(limit, 1 << 30)
    try:
        text = program.lower(*arguments, **keywords).as_text()
    finally:
        jax.config.update(limit, before)
    return max(map(len, re.findall(r"dense<[^>]*>", text)))


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_prompts_of_1_to_500_tokens_compile_at_most_12_programs():
    # A shape of its own, so that no other test has compiled for it.
    unseen = jquant.load(tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | {"intermediate_size": 48})))
    with compilations() as seen:
        for length in range(1, 501):
            options = {"temperature": 0.5 + length / 500, "seed": length, "max_new_tokens": 1 + length % 9}
            jquant.generate(unseen, tiny.token_ids(1, length), do_sample=True, **options)
    assert 0 < len(seen) <= 12, seen


@pytest.mark.slow
def test_source_lengths_share_one_decode_loop():
    with compilations() as seen:
        for length in range(1, 65):
            jquant.generate(model("bart"), tiny.token_ids(2, length), max_new_tokens=2)
    assert seen.count("jit(decode)") == 1 and seen.count("jit(encode)") == 4, seen


def test_new_weights_and_option_values_need_no_compilation():
    options = PROMPTS | {"max_new_tokens": 12, "suppress_tokens": [5], "repetition_penalty": 1.1}
    before = jquant.generate(model("rotary"), **options).sequences
    theirs = tiny.build("LlamaForCausalLM", seed=1, **tiny.LLAMA)
    other = jquant.load(tiny.save(theirs))
    with compilations() as seen:
        after = assert_matches(other, theirs, **options | {"suppress_tokens": [6], "repetition_penalty": 1.5})
    assert not seen and not np.array_equal(before, after)


@pytest.mark.parametrize("kind", ["rotary", "bart"])
def test_programs_hold_no_weights(kind, monkeypatch):
    programs = {name: getattr(steps, name) for name in ("encode", "empty_cache", "prefill", "decode")}
    calls = {name: watch(monkeypatch, name) for name in programs}
    jquant.generate(model(kind), **PROMPTS, max_new_tokens=2)

    assert calls["decode"]
    for name, program in programs.items():
        for arguments, keywords in calls[name][:1]:
            assert largest_constant(program, *arguments, **keywords) < 1000
    assert largest_constant(jax.jit(lambda: model(kind)(IDS).logits)) > 10_000


@pytest.mark.slow
@pytest.mark.parametrize("way", ["prompt_lookup_num_tokens", "assistant_model"])
def test_speculation_holds_no_weights_and_copies_no_cache(way, monkeypatch):
    speculate, calls = speculation.speculate, watch(monkeypatch, "speculate", speculation)
    jquant.generate(model("rotary"), IDS[2:], **{way: model("rotary") if way == "assistant_model" else 5})
    arguments, keywords = calls[0]
    assert largest_constant(speculate, *arguments, **keywords) < 1000
    lowered = speculate.lower(*arguments, **keywords)
    assert set(re.findall(r"= f32\[1,2,256,16\]\S* (copy|parameter)\(", lowered.compile().as_text())) == {"parameter"}


@pytest.mark.parametrize(("kind", "num_beams"), [("rotary", 1), ("bart", 3)])
def test_the_cache_is_donated_and_never_copied(kind, num_beams, monkeypatch):
    decode, calls, prefills = steps.decode, watch(monkeypatch, "decode"), watch(monkeypatch, "prefill")
    jquant.generate(model(kind), **models.inputs(kind), max_new_tokens=4, num_beams=num_beams)
    for arguments, _ in calls + prefills:
        assert all(buffer.is_deleted() for buffer in jax.tree.leaves(arguments[1].layers))
    arguments, keywords = calls[0]
    cache, compiled = arguments[1], decode.lower(*arguments, **keywords).compile()
    buffers = jax.tree.leaves((cache.layers, cache.memory))
    assert compiled.memory_analysis().alias_size_in_bytes >= sum(buffer.nbytes for buffer in buffers)
    for shape in {",".join(map(str, buffer.shape)) for buffer in buffers}:
        assert f"f32[{shape}]" in compiled.as_text()
        assert not re.search(rf"= f32\[{shape}\]\S* copy\(", compiled.as_text())
    assert all(len(buffer) == len(IDS) for buffer in jax.tree.leaves(cache.memory))


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, slow({"do_sample": True, "top_k": 1}), {"do_sample": True}], ids=str
)
def test_the_vocabulary_is_never_sorted(options, monkeypatch):
    decode, calls = steps.decode, watch(monkeypatch, "decode")
    jquant.generate(model("learned"), **PROMPTS, **options, max_new_tokens=1)
    arguments, keywords = calls[0]
    assert " sort(" not in decode.lower(*arguments, **keywords).compile().as_text()


@pytest.mark.parametrize(("num_beams", "count", "capacities"), [slow(1, 1030, {1024, 2048}), (3, 70, {64, 128})])
def test_the_cache_grows(num_beams, count, capacities, monkeypatch):
    calls = watch(monkeypatch, "decode")
    options = {"max_new_tokens": count, "min_new_tokens": count, "no_repeat_ngram_size": 3}
    assert_matches(model("rotary"), twin("rotary"), **PROMPTS, **options, num_beams=num_beams)
    assert {arguments[1].capacity for arguments, _ in calls} == capacities


def test_a_long_prompt_is_prefilled_in_chunks(monkeypatch):
    calls = watch(monkeypatch, "prefill")
    ids, mask = tiny.left_padded([tiny.token_ids(length, seed=length) for length in (65, 190, 3)])
    assert_matches(model("rotary"), twin("rotary"), input_ids=ids, attention_mask=mask, max_new_tokens=8)
    assert len(calls) == 3


@pytest.mark.parametrize(("kind", "num_beams"), [("rotary", 1), ("bart", 3)])
def test_the_accelerators_fixed_loop_gives_the_same_tokens(kind, num_beams, monkeypatch):
    calls = watch(monkeypatch, "decode")
    options = models.inputs(kind) | models.rules(kind) | {"num_beams": num_beams}
    assert_matches(model(kind, backend="tpu", dtype="float32"), twin(kind), **options)
    assert {keywords["turns"] for _, keywords in calls} == {8}


@pytest.mark.parametrize(("kind", "num_beams"), [("rotary", 1), slow("bart", 3)])
def test_generate_under_jit(kind, num_beams):
    options = models.rules(kind) | {"num_beams": num_beams, "pad_token_id": 3, "output_logprobs": True}
    expected = jquant.generate(model(kind), **models.inputs(kind), **options)
    result = jax.jit(lambda ours, inputs: jquant.generate(ours, **inputs, **options))(model(kind), models.inputs(kind))
    missing = ((0, 0), (0, 20 - expected.logprobs.shape[1]))
    np.testing.assert_array_equal(result.sequences, np.pad(expected.sequences, missing, constant_values=3))
    np.testing.assert_allclose(result.logprobs, np.pad(expected.logprobs, missing), atol=1e-4)


@pytest.mark.slow
def test_sampling_under_jit_with_constant_inputs():
    def sample(seed):
        return jquant.generate(model("learned"), IDS, MASK, do_sample=True, seed=seed, eos_token_id=[]).sequences

    np.testing.assert_array_equal(jax.jit(sample)(5), sample(5))
    with pytest.raises(jquant.JQuantError, match="needs a `key` or `seed`"):
        jax.jit(lambda: sample(None))()


@pytest.mark.parametrize("num_beams", [slow(1), 3])
def test_an_int8_cache(num_beams, monkeypatch):
    calls = watch(monkeypatch, "decode")
    options = {"max_new_tokens": 12, "num_beams": num_beams, "eos_token_id": [], "output_logprobs": True}
    source = models.inputs("bart")
    result = jquant.generate(model("bart"), **source, **options, cache_dtype="int8")
    cache = calls[0][0][1]
    assert {str(each.keys.dtype) for each in (cache.layers | cache.memory).values()} == {"int8"}
    tokens = np.asarray(result.sequences)
    exact = jax.nn.log_softmax(model("bart")(**source, decoder_input_ids=tokens[:, :-1]).logits)
    np.testing.assert_allclose(result.logprobs, np.take_along_axis(exact, tokens[:, 1:, None], 2)[..., 0], atol=0.1)


@pytest.mark.slow
def test_a_quantized_model_decodes_as_it_scores():
    quantized = model("rotary", quantize="int8")
    result = jquant.generate(quantized, IDS[2:], max_new_tokens=12, eos_token_id=[], output_logprobs=True)
    best = jax.nn.log_softmax(quantized(result.sequences).logits)[:, 12:-1].max(-1)
    np.testing.assert_allclose(result.logprobs, best, atol=0.1)
    assert result.sequences[0, 13] == plain("rotary")[2][0]
