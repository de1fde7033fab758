"""Real speech models at int8, against float, on the reference clips. Run with -s to see the figures."""

import functools
import re

import jiwer
import numpy as np
import pytest
import soundfile
import soxr

import jquant
from jquant.pipelines.speech.audio import open_audio

pytestmark = [pytest.mark.hub, pytest.mark.shared]

CLIPS = ("librispeech-2412-153948-0000.flac", "LJ002-0020.wav", "LJ002-0035.wav")
RATE = 16000


@functools.lru_cache(maxsize=3)
def pipeline(name, quantize="int8"):
    return jquant.pipeline(name, quantize=quantize)


@pytest.fixture(scope="module")
def clips(shared):
    return [shared / "data" / name for name in CLIPS]


@pytest.fixture(scope="module")
def truths(clips):
    return [clip.with_suffix(".txt").read_text().strip() for clip in clips]


def join(clips, truths, seconds):
    """At least so many seconds of the clips in turn, with half a second between them, and what is said."""
    parts = [np.concatenate([*open_audio(clip).blocks(RATE), np.zeros(RATE // 2, np.float32)]) for clip in clips]
    rounds = -(-seconds * RATE // sum(map(len, parts)))
    return (np.concatenate(parts * rounds), RATE), " ".join(truths * rounds)


def errors_per_hundred(truths, texts):
    def spelled(text):
        text = text.lower().replace("1813", "eighteen thirteen").replace("8", "eight")
        return re.sub(r"[^\w']+", " ", text).strip()

    return 100 * jiwer.wer([*map(spelled, truths)], [*map(spelled, texts)])


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("openai/whisper-small", 90), ("openai/whisper-tiny", 180), ("facebook/wav2vec2-base-960h", 90)],
)
def test_int8_adds_at_most_one_error_per_hundred_words(name, seconds, clips, truths):
    alone, together, joined = {}, {}, join(clips, truths, seconds)
    for quantize in (None, "int8"):
        alone[quantize] = errors_per_hundred(truths, [pipeline(name, quantize)(clip) for clip in clips])
        together[quantize] = errors_per_hundred([joined[1]], [pipeline(name, quantize)(joined[0])])
    print(f"{name}: errors per hundred words, alone {alone}, joined {together}")
    for errors in (alone, together):
        assert errors["int8"] <= errors[None] + 1
        assert errors[None] < 15


def test_two_kinds_of_model_agree_on_when_each_word_is_said(clips, tmp_path):
    samples, rate = soundfile.read(clips[0])
    soundfile.write(tmp_path / "stereo.mp3", np.stack([soxr.resample(samples, rate, 44100)] * 2, axis=1), 44100)
    heard = pipeline("openai/whisper-tiny").transcribe(tmp_path / "stereo.mp3", timestamps="word")
    spelled = pipeline("facebook/wav2vec2-base-960h").transcribe(clips[0], timestamps="word")
    ours, theirs = ([word for segment in t.segments for word in segment.words] for t in (heard, spelled))
    assert heard.language == "en" and len(ours) == len(theirs)
    # One model's words last until the next begins, and the other's end with their last letter, so compare middles.
    gaps = np.array([(a.start + a.end - b.start - b.end) / 2 for a, b in zip(ours, theirs, strict=True)])
    print(f"word middles differ by {np.median(abs(gaps)):.3f} s in the median; all: {gaps.round(2)}")
    assert np.median(abs(gaps)) < 0.1 and abs(gaps).max() < 0.5
