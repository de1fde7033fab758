"""Stop strings end a row where transformers ends it."""

import functools
import itertools

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers

import jquant
from jquant.errors import InputError
from jquant.generation import History, generate_many
from jquant.generation.stops import stop_strings
from tests import tiny
from tests.generation import models
from tests.generation.models import PROMPTS, ROWS, assert_matches, model, plain, slow, twin

_STRINGS = ("aab", "a b", "é", "bé a", "b\n", "abab")


@functools.cache
def tokenizer(kind):
    """Fewer tokens than the models have, of so few letters that most strings can be split in many ways."""
    letters, others, decoder = {
        "bytes": ("abĠ", ["Ã", "©", "Ã©", "bÃ", "©Ġa", "Ċ", "bĊĊ"], decoders.ByteLevel()),
        "fallback": (
            "ab▁",
            ["<0xC3>", "<0xA9>", "<0x0A>", "é", "bé"],
            decoders.Sequence(
                [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
            ),
        ),
        "spaces": ("ab▁", ["é", "bé", "\n", "é▁a"], decoders.Metaspace()),
    }[kind]
    words = ["".join(word) for length in range(1, 5) for word in itertools.product(letters, repeat=length)]
    vocabulary = {token: index for index, token in enumerate([*"cdef", *others, *words][:128])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = decoder
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


@jax.jit
def _completed(stops, tokens):
    lengths = np.full(len(tokens), tokens.shape[1] - 1)
    history = History(tokens=tokens, lengths=lengths, prompt_lengths=lengths, step=0)
    return stops.are_completed(stops.states(history), tokens[:, -1])


def assert_found_alike(theirs, strings, tokens):
    expected = transformers.StopStringCriteria(theirs, strings)(torch.tensor(tokens), None).numpy()
    assert expected.any() and not expected.all()
    np.testing.assert_array_equal(_completed(stop_strings(tuple(strings), theirs), tokens), expected)


@pytest.mark.parametrize("kind", ["bytes", "fallback", "spaces"])
def test_strings_are_found_however_they_are_split(kind):
    random = np.random.default_rng(0)
    tokens = np.where(random.random((20000, 6)) < 0.8, random.integers(3, 24, (20000, 6)), tiny.token_ids(20000, 6))
    for strings in (*([string] for string in _STRINGS), _STRINGS):
        assert_found_alike(tokenizer(kind), strings, tokens)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_published_tokenizers(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ids = theirs("User: un café, s'il vous plaît.\n\nNon-stop 🦜 stopped.</s> User: the end. Stop!").input_ids
    tokens = np.lib.stride_tricks.sliding_window_view(ids, 5)
    assert_found_alike(theirs, ["stop", "é, s", " User:", "</s>", *(["🦜", "\n\n"] if "Smol" in name else [])], tokens)


def stopping(kind):
    """Strings that the rows come to at different steps, each over several tokens."""
    theirs = tokenizer("bytes")
    texts = [theirs.decode(row[start : start + 3]) for row, start in zip(plain(kind), (1, 6), strict=False)]
    strings = [text.replace("\ufffd", "")[1:-1] for text in texts]
    return {"stop_strings": strings, "tokenizer": theirs, "max_new_tokens": 12}


@pytest.mark.parametrize(
    ("kind", "num_beams"),
    [("learned", 1), ("learned", 3), slow("bart", 3), slow("rotary", 1), slow("alibi", 1), slow("windowed", 1)],
)
def test_generation_stops_as_in_transformers(kind, num_beams):
    options = models.inputs(kind) | {"num_beams": num_beams, "num_return_sequences": num_beams}
    options |= {"length_penalty": 0.0} if num_beams > 1 else {}
    stopped = assert_matches(model(kind), twin(kind), **options, **stopping(kind))
    assert not np.array_equal(stopped, models.reference(twin(kind), **options, max_new_tokens=12).sequences)


def test_a_string_from_the_checkpoint_may_begin_in_the_prompt():
    theirs = tokenizer("bytes")
    configured = models.with_defaults(
        model("learned"), stop_strings=theirs.decode([ROWS[2][-1], plain("learned")[2][0]])
    )
    sequences = jquant.generate(configured, **PROMPTS, tokenizer=theirs, max_new_tokens=12).sequences
    assert sequences[2, 13:].tolist() == [plain("learned")[2][0]] + [0] * (sequences.shape[1] - 14)


@pytest.mark.slow
def test_in_a_queue_and_amid_guesses():
    options = stopping("learned")
    results = generate_many(model("learned"), ROWS, batch_size=2, assistant_model=model("learned"), **options)
    for row, result in zip(ROWS, results, strict=True):
        expected = models.reference(twin("learned"), input_ids=row[None], **options)
        np.testing.assert_array_equal(result.sequences, expected.sequences)


def test_a_string_that_no_tokens_spell():
    with pytest.raises(InputError, match="no tokens that spell the stop string 'az'"):
        jquant.generate(model("learned"), **PROMPTS, stop_strings=["a", "az"], tokenizer=tokenizer("bytes"))
