"""Transcription with tiny random models, against transformers where it does the same."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import jquant
from jquant.errors import InputError
from jquant.generation import Generated
from jquant.pipelines.speech import attempts, ctc, windows
from jquant.pipelines.speech.vocabulary import Vocabulary
from tests.pipelines import checkpoints

RATE = 16000


def noise(seconds, seed=0):
    count = round(seconds * RATE)
    return (np.random.default_rng(seed).normal(0, 0.1, count) * np.sin(np.arange(count) / 700)).astype(np.float32)


def reference_text(model, tokenizer, samples, language=None, task="transcribe", banned=()):
    """Detects the language, then picks the likeliest text token eight times."""
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins, chunk_length=1)
    features = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features

    def token(name):
        return tokenizer.convert_tokens_to_ids(f"<|{name}|>")

    def pick(ids, allowed):
        logits = model(features, decoder_input_ids=torch.tensor([ids])).logits[0, -1]
        return max(allowed, key=lambda candidate: logits[candidate])

    ids = [token("startoftranscript")]
    ids += [
        token(language) if language else pick(ids, map(token, ("en", "de", "ja"))),
        token(task),
        token("notimestamps"),
    ]
    while len(ids) < 12 and ids[-1] != token("endoftext"):
        ids.append(pick(ids, set(range(token("endoftext") + 1)) - set(banned)))
    return tokenizer.decode(ids[4:], skip_special_tokens=True).strip(), tokenizer.decode(ids[1]).strip("<|>")


@pytest.fixture(scope="module")
def listen():
    return jquant.pipeline(checkpoints.whisper()[1])


def letters_only(tokenizer):
    return [token for token in range(256) if not tokenizer.decode(token).isalpha()]


@pytest.mark.parametrize(("bands", "has_file"), [(80, False), (128, False), (80, True), (128, True)])
def test_a_short_clip_matches_transformers(bands, has_file):
    model, folder = checkpoints.whisper(bands)
    settings = transformers.WhisperFeatureExtractor(bands, chunk_length=1).to_dict()
    listen = jquant.pipeline(checkpoints.with_files(folder, {"preprocessor_config.json": settings} if has_file else {}))
    banned = letters_only(listen.tokenizer)
    options = {"temperature": 0, "max_new_tokens": 8, "suppress_tokens": banned}
    result = listen.transcribe((noise(0.7), RATE), timestamps=None, **options)
    assert (result.text, result.language) == reference_text(model, listen.tokenizer, noise(0.7), banned=banned)
    assert result.text.isalpha() and result.duration == 0.7
    for language, code in (("German", "de"), ("ja", "ja")):
        expected, _ = reference_text(model, listen.tokenizer, noise(0.7), code, "translate", banned)
        assert listen(noise(0.7), sampling_rate=RATE, language=language, translate=True, **options) == expected


def test_long_recordings_give_ordered_words_alone_and_in_a_list(listen):
    recordings = [(noise(0.6, 1), RATE), (np.concatenate([np.zeros(RATE, np.float32), noise(2.3)]), RATE)]
    options = {"timestamps": "word", "temperature": 0, "suppress_tokens": letters_only(listen.tokenizer)}
    together = listen.transcribe(recordings, **options)
    assert together == [listen.transcribe(recording, **options) for recording in recordings]
    segments = together[1].segments
    edges = [edge for segment in segments for word in segment.words for edge in (word.start, word.end)]
    assert edges == sorted(edges) and edges[0] >= 1 and 2.3 < edges[-1] <= together[1].duration == 3.3
    assert all(segment.text.split() == [word.text for word in segment.words] for segment in segments)


def test_windows_move_on_to_the_end_of_the_last_whole_phrase(listen, monkeypatch):
    vocabulary = Vocabulary.read(listen.tokenizer, {"is_multilingual": True}, 0)
    script, prefixes = iter([[0, " a", 20, 25, " b", 40, 45, " cut"], [5, " c", 30], [], [10, " d", 50]]), []

    def decode(model, _, encoded, given, *rest):
        prefixes.extend(given)
        parts = ([vocabulary.first_timestamp + p] if isinstance(p, int) else vocabulary.encode(p) for p in next(script))
        return [list(itertools.chain(*parts))]

    monkeypatch.setattr(windows, "decode_windows", decode)
    result = listen.transcribe((noise(3.5), RATE), language="de", prompt="Jo")
    expected = [(" a", 0, 0.4), (" b", 0.5, 0.8), (" c", 0.9, 1.4), (" d", 3.0, 3.5)]
    assert [(segment.text, segment.start, segment.end) for segment in result.segments] == expected
    opening = "<|startofprev|> Jo<|startoftranscript|><|de|><|transcribe|>"
    assert ["".join(listen.tokenizer.convert_ids_to_tokens(ids)).replace("Ġ", " ") for ids in prefixes] == [opening] * 4


def test_silence_has_no_words(listen):
    result = listen.transcribe((np.zeros(40000), RATE))
    assert (result.text, result.language, result.duration) == ("", None, 2.5)


@pytest.mark.parametrize(
    ("results", "no_speech", "expected"),
    [
        ([("fine", -0.2)], 0.9, "fine"),
        ([("la " * 40, -0.1), ("unsure", -2), ("fine", -0.5)], 0, "fine"),
        ([("poor", -3), ("best", -2), ("worst", -4)], 0, "best"),
        ([("invented", -2)], 0.9, ""),
    ],
)
def test_doubtful_windows_are_tried_again(listen, monkeypatch, results, no_speech, expected):
    vocabulary, remaining = Vocabulary.read(listen.tokenizer, {}, 0), list(results)

    def generate(model, *, do_sample, **options):
        assert do_sample == (len(remaining) < len(results))
        text, logprob = remaining.pop(0)
        tokens = [*vocabulary.encode(text), vocabulary.end]
        return Generated(sequences=np.array([[0, *tokens]]), logprobs=np.full((1, len(tokens)), logprob))

    monkeypatch.setattr(attempts, "generate", generate)
    monkeypatch.setattr(attempts, "select", lambda encoded, rows: encoded)
    [tokens] = attempts.decode_windows(None, vocabulary, None, [[0]], lambda _: no_speech, (0, 0.5, 1), {})
    assert vocabulary.decode(tokens) == expected and not remaining


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "fr"}, "choose from de, en, ja"),
        ({"timestamps": "letter"}, "timestamps must be"),
        ({"prompt": "long " * 9}, "shorten it"),
        ({"prompt": ["a"]}, "Expected a text"),
        ({"temperature": []}, "temperature is empty"),
        ({"eos_token_id": 1}, "leave it out"),
    ],
)
def test_bad_options_are_refused(listen, options, message):
    with pytest.raises(InputError, match=message):
        listen.transcribe((noise(0.1), RATE), **options)


def test_an_english_model_neither_translates_nor_takes_languages():
    folder = checkpoints.with_files(checkpoints.whisper()[1], {"generation_config.json": {"is_multilingual": False}})
    for options, message in (({"translate": True}, "cannot translate"), ({"language": "de"}, r"choose from en\.")):
        with pytest.raises(InputError, match=message):
            jquant.pipeline(folder)((noise(0.1), RATE), **options)


@pytest.mark.parametrize(
    ("build", "extractor", "seconds"),
    [
        (checkpoints.wav2vec2, "Wav2Vec2FeatureExtractor", (0.11, 0.3)),
        (checkpoints.wav2vec2_bert, "SeamlessM4TFeatureExtractor", (0.805, 2.005)),
    ],
)
def test_ctc_matches_transformers(build, extractor, seconds):
    model, folder = build()
    listen, clips = jquant.pipeline(folder), [noise(length) for length in seconds]
    for clip, result in zip(clips, listen.transcribe(clips, sampling_rate=RATE, timestamps="word"), strict=True):
        inputs = getattr(transformers, extractor)()(
            clip, sampling_rate=RATE, return_tensors="pt", pad_to_multiple_of=None
        )
        labels = model(**inputs).logits[0].argmax(-1)
        labels[(labels == 1) | (labels == 2)] = 0
        expected = listen.tokenizer.decode(labels, output_word_offsets=True).word_offsets
        words, frame = [word for segment in result.segments for word in segment.words], len(clip) / RATE / len(labels)
        assert [word.text for word in words] == [word["word"] for word in expected] == result.text.split() != []
        assert [w.start for w in words] == pytest.approx([w["start_offset"] * frame for w in expected], abs=frame * 1.5)
    with pytest.raises(InputError, match="no option language"):
        listen(clips, sampling_rate=RATE, language="en")


def test_ctc_chunks_cover_every_frame_once(monkeypatch):
    folder = checkpoints.with_files(checkpoints.wav2vec2()[1], {"preprocessor_config.json": {"do_normalize": False}})
    listen, labels = jquant.pipeline(folder, batch_size=2), np.random.default_rng(0).choice([0, 4, 5, 6, 7], 4000)
    # In place of the model: each frame of 20 samples holds its label.
    monkeypatch.setattr(type(listen), "_label", lambda _, chunks: [chunk.values[::20].astype(int) for chunk in chunks])
    texts = listen([np.repeat(labels[:count], 20).astype(np.float32) for count in (1025, 4000, 9)], sampling_rate=RATE)
    assert [text.split() for text in texts] == [listen.tokenizer.decode(labels[:n]).split() for n in (1025, 4000, 9)]


@pytest.mark.parametrize(("old", "new"), [(9, 10), (10, 9)])
def test_a_letter_that_two_chunks_place_differently_is_written_once(old, new):
    labels = [0] * 25
    labels[5 + old] = 7
    ctc.splice(labels, np.where(np.arange(30) == new, 7, 0), 5)
    assert len(labels) == 35 and labels.count(7) == 1
