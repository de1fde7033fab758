"""Checkpoints whose sizes no mesh divides, and the comparison with one device."""

import functools

import numpy as np

from tests import tiny
from tests.checkpoints.harness import quantized
from tests.checkpoints.packers import PACKERS
from tests.families.harness import LENGTH, MASK
from tests.sharding import jobs
from tests.sharding.workers import on_eight_devices

# Every product is the same, but devices add them in another order. Logits of about 5 then differ by some float32
# roundings, while one misplaced head, group or bias moves them by 0.01 or more.
TOLERANCE = 5e-5
INPUTS = {"input_ids": tiny.token_ids(3, LENGTH), "attention_mask": MASK}
GREEDY = {"max_new_tokens": 6}


@functools.cache
def odd_llama():
    """9 heads share 3, as in SmolLM2-135M. A head is a quarter of an int4 group, and the last group is short."""
    sizes = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 224}
    config = tiny.LLAMA | sizes | {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
    return tiny.save(tiny.build("LlamaForCausalLM", **config))


@functools.cache
def packed(name):
    """Widths of whole words, which the formats need."""
    return quantized(_wide_llama(), PACKERS[name])[0]


@functools.cache
def _wide_llama():
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 160}
    config = tiny.LLAMA | sizes | {"num_hidden_layers": 1, "attention_bias": True, "tie_word_embeddings": True}
    return tiny.save(tiny.build("LlamaForCausalLM", **config))


def source(weights):
    """The folder and the options of `load` for float, a scheme, or a packer's format."""
    if weights in PACKERS:
        return packed(weights), {}
    return odd_llama(), {"quantize": None if weights == "float" else weights}


def assert_like_one_device(folder, mesh, inputs=INPUTS, generation=None, *, tolerance=TOLERANCE, **options):
    expected = on_eight_devices(jobs.results, folder, None, inputs, generation, **options)
    assert_same(on_eight_devices(jobs.results, folder, mesh, inputs, generation, **options), expected, tolerance)


def assert_same(actual, expected, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert np.isfinite(values).all() and np.ptp(values) > 0, name
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance, err_msg=name)
