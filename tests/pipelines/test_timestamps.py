"""The grammar of timestamps, and word alignment."""

import types

import jax
import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

import jquant
from jquant.errors import CheckpointError
from jquant.generation import History
from jquant.pipelines.speech import alignment
from jquant.pipelines.speech.timestamps import TokenRules, parse
from jquant.pipelines.speech.vocabulary import Vocabulary
from tests.pipelines import checkpoints


def test_rules_allow_what_those_of_transformers_allow():
    config = types.SimpleNamespace(no_timestamps_token_id=11, eos_token_id=10, max_initial_timestamp_index=3)
    reference = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    rules = TokenRules(end=10, first_timestamp=12, timed=True, latest_start=3)
    apply, random = jax.jit(TokenRules.__call__), np.random.default_rng(0)
    ids = np.zeros((64, 1), np.int32)
    for step in range(8):
        logits = random.normal(np.where(np.arange(40) < 10, 0, -np.arange(40) / 25), size=(64, 40)).astype(np.float32)
        history = History(
            tokens=np.pad(ids, ((0, 0), (0, 8 - step)), constant_values=-1),
            lengths=np.full(64, step + 1),
            prompt_lengths=np.full(64, 1),
            step=np.int32(step),
        )
        expected = reference(torch.tensor(ids), torch.tensor(logits)).numpy()
        np.testing.assert_array_equal(apply(rules, history, logits), expected)
        ids = np.column_stack([ids, np.where(np.arange(40) == 10, -1e9, expected).argmax(1)]).astype(np.int32)
    assert 0.2 < (ids[:, 2:] >= 12).mean() < 0.8


@pytest.mark.parametrize(
    ("tokens", "phrases", "used"),
    [
        ([102, 1, 2, 110, 112, 3, 130], [([1, 2], 2, 10), ([3], 12, 30)], 50),
        ([100, 1, 110, 112], [([1], 0, 10)], 10),
        ([100, 1, 110, 112, 3], [([1], 0, 10)], 10),
        ([104, 1, 2], [([1, 2], 4, 50)], 50),
        ([100, 1, 160, 160, 2], [([1], 0, 50), ([2], 50, 50)], 50),
        ([1, 2], [([1, 2], 0, 50)], 50),
        ([], [], 50),
    ],
)
def test_the_next_window_starts_after_the_last_whole_phrase(tokens, phrases, used):
    found, frames = parse(tokens, 100, 50)
    assert ([(phrase.tokens, phrase.start, phrase.end) for phrase in found], frames) == (phrases, used)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 40), (12, 5), (6, 1)])
def test_the_path_is_that_of_plain_dynamic_time_warping(shape):
    for seed in range(5):
        costs = np.random.default_rng(seed).normal(size=shape)
        rows, columns = _dynamic_time_warping(costs)
        np.testing.assert_array_equal(alignment.cheapest_path(costs), columns[np.diff(rows, prepend=-1) > 0])


def test_tokens_start_where_attention_turns_to_them():
    owners = np.repeat(np.arange(4), [10, 25, 8, 17])
    weights = (owners == np.arange(4)[:, None]) + np.random.default_rng(0).random((3, 4, 60)) / 5
    assert alignment.token_frames(weights, 7).tolist() == [0, 10, 35, 43]


def test_heads_are_the_checkpoints_or_the_upper_half():
    decoder = jquant.load(checkpoints.whisper()[1]).spec.decoder
    assert alignment.alignment_heads(decoder, None) == ((1, 0), (1, 1))
    assert alignment.alignment_heads(decoder, [[0, 1]]) == ((0, 1),)
    with pytest.raises(CheckpointError, match="alignment_heads"):
        alignment.alignment_heads(decoder, [[0, 2]])


def test_words_keep_characters_whole_and_punctuation_takes_no_time():
    vocabulary = Vocabulary.read(checkpoints.whisper_tokenizer(), {}, 0)
    tokens = vocabulary.encode(" Sé it's, 東京。 <|en|>")
    words = alignment.split_words(tokens, vocabulary.decode)
    assert [word.text for word in words] == ["Sé", "it's,", "東", "京。", "<|en|>"]
    assert [vocabulary.decode(tokens[word.first : word.stop]) for word in words[:4]] == [" Sé", " it's", " 東", "京"]
    assert max(tokens) < vocabulary.end
