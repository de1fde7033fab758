"""The main job on published checkpoints."""

import jax
import numpy as np
import pytest
import torch
import transformers

import jquant
from jquant_kernels.samples import relative_error

pytestmark = pytest.mark.hub

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "The lighthouse keeper climbed the stairs every evening, and from the top he could see"


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_float32_gives_the_logits_and_greedy_tokens_of_transformers(name):
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    expected = reference.generate(ids, max_new_tokens=64, min_new_tokens=64, do_sample=False).numpy()
    model = jquant.load(name)
    np.testing.assert_array_equal(jquant.generate(model, ids, max_new_tokens=64, min_new_tokens=64).sequences, expected)
    with torch.no_grad():
        error = relative_error(model(expected).logits, reference(torch.tensor(expected)).logits)
    print(f"{name}: relative error {error:.1e}")
    assert error < 1e-4


@pytest.mark.shared
@pytest.mark.parametrize(("name", "bounds"), [(SMOL, {"int8": 0.0075, "int4": 0.15}), (GPT2, {"int8": 0.015})])
def test_schemes_stay_close_to_float(name, bounds, shared):
    """The bounds are KL divergences in nats per token."""
    text = (shared / "data" / "wiki.test.raw").read_text("utf-8")[:9000]
    ids = np.reshape(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids[:1024], (2, 512))
    expected = jax.nn.log_softmax(jquant.load(name)(ids).logits)
    for scheme, bound in bounds.items():
        actual = jax.nn.log_softmax(jquant.load(name, quantize=scheme)(ids).logits)
        assert (np.exp(expected) * (expected - actual)).sum(-1).mean() < bound
