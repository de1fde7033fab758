import tracemalloc

import numpy as np
import pytest
import soundfile
import transformers

from jquant.errors import InputError
from jquant.pipelines.speech.audio import Cursor, open_audio
from jquant.pipelines.speech.mel import LogMel


def tone(rate, seconds=5.0, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def read(*arguments):
    return np.concatenate(list(open_audio(*arguments).blocks(16000)))


def assert_is_the_tone(samples, tolerance=1e-3):
    assert samples.dtype == np.float32 and len(samples) == 80000
    np.testing.assert_allclose(samples[2000:-2000], tone(16000)[2000:-2000], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_16", 16000, 1, 1e-3),
        ("a.wav", "PCM_U8", 8000, 1, 2e-2),
        ("ä b.WAV", "FLOAT", 22050, 6, 1e-3),
        ("a.flac", "PCM_24", 96000, 2, 1e-3),
        ("a.mp3", None, 44100, 2, 3e-2),
        ("a.mp3", None, 16000, 1, 3e-2),
    ],
)
def test_files_of_any_rate_and_channel_count(tmp_path, capfd, name, subtype, rate, channels, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate, subtype)
    assert_is_the_tone(read(tmp_path / name), tolerance)
    assert capfd.readouterr().err == ""


def test_arrays_in_each_form():
    stereo = np.stack([tone(22050)] * 2)
    assert_is_the_tone(read((stereo, 22050)))
    assert_is_the_tone(read({"array": stereo.T, "sampling_rate": 22050}, 8000))
    assert_is_the_tone(read((tone(48000) * 2**15).astype(np.int16), 48000))
    assert_is_the_tone(read((tone(16000) * 128 + 128.5).astype(np.uint8), 16000), 1e-2)


def test_sounds_above_the_new_rate_are_removed_and_not_folded_down():
    assert abs(read(tone(48000, hertz=12000), 48000)[2000:-2000]).max() < 1e-3


@pytest.mark.parametrize(
    ("value", "rate", "message"),
    [
        (np.zeros(9), None, "need their sampling_rate"),
        (np.zeros(9), 16, "need their sampling_rate"),
        (np.zeros(0), 16000, "must be numbers"),
        (np.zeros((2, 2, 9)), 16000, "must be numbers"),
        (np.zeros(9, np.int64), 16000, "full scale"),
        (np.full(9, np.nan), 16000, "NaN"),
        ("absent.wav", None, "no audio file"),
        (__file__, None, "cannot be read as audio"),
    ],
)
def test_bad_audio_is_refused(value, rate, message):
    with pytest.raises(InputError, match=message):
        read(value, rate)


def test_a_cut_off_file_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(16000), 16000)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(InputError, match="damaged"):
        read(path)


@pytest.mark.parametrize(
    ("edit", "seconds"),
    [
        (lambda data: data + data, 12),
        (lambda data: data + b"TAG" + bytes(125) + data + b"TAG" + bytes(125), 12),
        (lambda data: data + b"APETAGEX" + bytes(900), 6),
        (lambda data: data[data.index(data[:2], 100) :], 6),
    ],
    ids=["joined", "joined with tags", "closing tag", "no header"],
)
def test_an_mp3_is_read_past_the_length_that_it_states(tmp_path, edit, seconds):
    # The loud start has large frames, from which a decoder guesses too short a length.
    samples = np.concatenate([np.random.default_rng(0).normal(0, 0.2, 16000), tone(16000)])
    soundfile.write(path := tmp_path / "a.mp3", samples, 16000, bitrate_mode="VARIABLE", compression_level=0.3)
    path.write_bytes(edit(path.read_bytes()))
    assert len(read(path)) / 16000 == pytest.approx(seconds, abs=0.15)


def test_memory_does_not_grow_with_the_length(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(8000 * 600, np.int16), 8000)
    tracemalloc.start()
    cursor = Cursor(open_audio(tmp_path / "long.wav"), 16000)
    while len(cursor.peek(16000 * 30)):
        cursor.advance(16000 * 25)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cursor.position == 16000 * 600 and peak < cursor.position * 4 / 5


@pytest.mark.parametrize("bands", [80, 128])
def test_spectrograms_are_those_of_transformers(bands):
    samples = (tone(16000, 1.3) + np.random.default_rng(0).normal(0, 0.01, 20800)).astype(np.float32)
    expected = transformers.WhisperFeatureExtractor(bands, chunk_length=2)(samples, sampling_rate=16000)
    actual = LogMel(bands=bands, columns=200, rate=16000, hop=160, size=400)(samples)
    np.testing.assert_allclose(actual, expected.input_features[0], atol=1e-4)
