"""Tiny models beside their transformers twins, and the comparison of what the two generate."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import torch
from transformers import GenerationMixin

import jquant
from jquant.generation import steps
from tests import tiny

_BART = {
    "d_model": 64,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "decoder_start_token_id": 1,
    "tie_word_embeddings": False,
}
_UNTIED = {"tie_word_embeddings": False}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
_DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0}
# Tied random models only repeat their last token.
_CONFIGS = {
    "rotary": ("LlamaForCausalLM", tiny.LLAMA),
    "experts": ("MixtralForCausalLM", tiny.LLAMA | {"num_local_experts": 4}),
    "learned": ("GPT2LMHeadModel", tiny.GPT2 | _UNTIED | {"n_layer": 1}),
    "alibi": ("BloomForCausalLM", {"hidden_size": 64, "n_layer": 2, "n_head": 4} | _UNTIED),
    "windowed": ("MistralForCausalLM", tiny.LLAMA | {"sliding_window": 6}),
    "long": ("LlamaForCausalLM", tiny.LLAMA | {"rope_parameters": _LONG_ROPE, "max_position_embeddings": 64}),
    "dynamic": ("LlamaForCausalLM", tiny.LLAMA | {"rope_parameters": _DYNAMIC_ROPE, "max_position_embeddings": 16}),
    "bart": ("BartForConditionalGeneration", _BART | {"max_position_embeddings": 64, "forced_eos_token_id": None}),
    "marian": ("MarianMTModel", _BART | {"max_position_embeddings": 64, "forced_eos_token_id": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        _BART | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 48},
    ),
}
ROWS = [tiny.token_ids(length, seed=length) for length in (1, 5, 13)]
IDS, MASK = tiny.left_padded(ROWS)
PROMPTS = {"input_ids": IDS, "attention_mask": MASK}


def slow(*values):
    """One case that only the full run has."""
    return pytest.param(*values, marks=pytest.mark.slow)


def watch(monkeypatch, name, module=steps):
    """The arguments and keywords of each call of a compiled program."""
    calls, program = [], getattr(module, name)

    def record(*arguments, **keywords):
        calls.append((arguments, keywords))
        return program(*arguments, **keywords)

    monkeypatch.setattr(module, name, record)
    return calls


def prefilled_tokens(calls):
    """How many tokens the watched calls of `prefill` computed."""
    return sum(
        int(((ids >= 0) & (start + np.arange(ids.shape[1]) < lengths[:, None] - 1)).sum())
        for (_, _, ids, start, lengths), _ in calls
    )


def build(kind):
    architecture, config = _CONFIGS[kind]
    theirs = tiny.build(architecture, **config)
    for table in theirs.modules():
        if isinstance(table, torch.nn.Embedding) and len(table.weight) == tiny.VOCABULARY and kind != "t5":
            # Or the biases outweigh the tokens, and every row says the same.
            table.weight.normal_()
    return theirs


@functools.cache
def twin(kind):
    return build(kind)


@functools.cache
def model(kind, **options):
    return jquant.load(tiny.save(twin(kind)), **options)


def with_defaults(ours, **settings):
    """The same model, as if its checkpoint had these generation settings too."""
    copy = ours.anonymous()
    copy.origin = dataclasses.replace(ours.origin, generation_json=json.dumps(ours.origin.generation_config | settings))
    return copy


def inputs(kind):
    """A padded batch. The absolute positions of an encoder need its padding on the right in transformers."""
    if kind == "whisper":
        return {"input_features": np.random.default_rng(0).normal(size=(3, 8, 40)).astype(np.float32)}
    if kind in ("bart", "marian"):
        return {name: np.ascontiguousarray(rows[:, ::-1]) for name, rows in PROMPTS.items()}
    return PROMPTS


def reference(theirs, **arguments):
    """transformers' own generate, without what some model classes put around it."""
    arguments = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    return GenerationMixin.generate(theirs, return_dict_in_generate=True, output_scores=True, **arguments)


def assert_matches(ours, theirs, **arguments):
    """Returns the sequences."""
    expected, result = reference(theirs, **arguments), jquant.generate(ours, **arguments)
    np.testing.assert_array_equal(result.sequences, expected.sequences)
    if arguments.get("num_beams", 1) > 1:
        np.testing.assert_allclose(result.sequences_scores, expected.sequences_scores, rtol=1e-4)
    return np.asarray(result.sequences)


@functools.cache
def plain(kind):
    """Twelve greedy tokens a row, from which tests choose tokens that matter."""
    return reference(twin(kind), **inputs(kind), max_new_tokens=12).sequences[:, -12:].tolist()


def ends(kind):
    """End tokens that rows reach at different steps."""
    return [plain(kind)[0][2], plain(kind)[1][6]]


def rules(kind):
    """Every option that edits logits."""
    first, second, third = plain(kind)
    return {
        "eos_token_id": ends(kind),
        "min_new_tokens": 4,
        "repetition_penalty": 1.3,
        "no_repeat_ngram_size": 2,
        "bad_words_ids": [[third[4]], second[:2], first[3:6]],
        "suppress_tokens": [third[2], 7],
        "begin_suppress_tokens": [third[0]],
        "forced_bos_token_id": 9,
        "forced_eos_token_id": 2,
        "max_new_tokens": 20,
    }
