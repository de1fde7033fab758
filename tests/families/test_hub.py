"""Real checkpoints against transformers, in float32."""

import numpy as np
import pytest
import torch
import transformers

import jquant
from tests.families import harness

pytestmark = pytest.mark.hub

NAMES = [
    "EleutherAI/pythia-160m",
    "google-t5/t5-small",
    "google/flan-t5-base",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
    "openai/whisper-small",
    "facebook/wav2vec2-base-960h",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
]


def short_input(name, config):
    if config.model_type in ("whisper", "wav2vec2"):
        seconds = np.arange(16000) / 16000
        sound = np.sin(1500 * seconds**2) * 0.3 + np.random.default_rng(0).normal(0, 0.02, seconds.shape)
        extract = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = dict(extract(sound.astype(np.float32), sampling_rate=16000, return_tensors="np"))
    else:
        tokenize = transformers.AutoTokenizer.from_pretrained(name)
        inputs = dict(tokenize("Ada moved from Lisbon to Oslo, and she liked it.", return_tensors="np"))
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = np.array([[config.decoder_start_token_id, 100, 200, 300]])
    return inputs


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_transformers(name):
    config = transformers.AutoConfig.from_pretrained(name)
    inputs, field = short_input(name, config), "last_hidden_state" if "all-MiniLM" in name else "logits"
    reference = getattr(transformers, config.architectures[0]).from_pretrained(name, dtype=torch.float32)
    expected = getattr(harness.run(reference.requires_grad_(False), **inputs), field).numpy()
    del reference
    actual = np.asarray(getattr(jquant.load(name, dtype="float32")(**inputs), field))
    # Rounding errors grow with the logits, and Pythia's are near 800.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
