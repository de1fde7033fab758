"""Runs one batch through jquant, and each of its rows alone through transformers."""

import functools
import json
import re

import jax
import numpy as np
import torch
from flax import nnx

import jquant
from tests import tiny
from tests.families.cases import FAMILIES

TOLERANCE = 1e-4
LENGTH = 12
# A full row, and rows padded on the left and on the right.
MASK = np.array([[1] * 12, [0] * 5 + [1] * 7, [1] * 9 + [0] * 3])


def checkpoint(case, **options):
    """The reference and its folder. It is read back, since transformers does not save every tensor."""
    model = case.build()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    for name, parameter in model.named_parameters():
        # T5 does not scale its scores, but starts with small queries. Large ones would make attention one-hot.
        if name.endswith("Attention.q.weight"):
            parameter *= model.config.d_kv**-0.5
    folder = tiny.save(model, **options)
    return reference(type(model), folder), folder


def reference(model_class, folder):
    return model_class.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).requires_grad_(False)


@functools.cache
def family(name):
    """A shared reference and its folder; leave both as they are."""
    return checkpoint(FAMILIES[name])


def batch(config):
    """Inputs for a model with this config. Their padding holds values that would spoil a result."""
    noise = np.random.default_rng(0).standard_normal
    right = np.sort(MASK)[:, ::-1]
    if hasattr(config, "conv_dim"):
        return {"input_values": noise((3, 10 * LENGTH), np.float32), "attention_mask": right.repeat(10, axis=1)}
    if hasattr(config, "feature_projection_input_dim"):
        return {"input_features": noise((3, LENGTH, 32), np.float32), "attention_mask": right}
    if hasattr(config, "num_mel_bins"):
        inputs = {"input_features": noise((3, config.num_mel_bins, 2 * LENGTH), np.float32)}
    else:
        inputs = {"input_ids": np.where(MASK, tiny.token_ids(3, LENGTH), 999), "attention_mask": MASK}
    if config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": tiny.token_ids(3, LENGTH, seed=1), "decoder_attention_mask": MASK[::-1]}
    return inputs


def run(model, **inputs):
    tensors = {name: torch.tensor(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()}
    return model(**tensors)


def alone(model, inputs, **options):
    """The reference's output for each row, which it sees without padding."""

    def row(name, index):
        mask = inputs.get("decoder_attention_mask" if name.startswith("decoder") else "attention_mask")
        return (inputs[name][index] if mask is None else inputs[name][index][mask[index] == 1])[None]

    names = [name for name in inputs if not name.endswith("mask")]
    return [run(model, **{name: row(name, index) for name in names}, **options) for index in range(len(MASK))]


def expected(model, inputs, field="logits"):
    """A field of the reference's outputs, for all real positions in turn."""
    return np.concatenate([getattr(output, field)[0] for output in alone(model, inputs)])


def real(output, field="logits"):
    """A field of our output, in the order of `expected`."""
    return np.asarray(getattr(output, field), np.float32)[np.asarray(output.attention_mask)]


def cached_logits(model, inputs, chunk):
    """The logits of real positions when the decoder is fed `chunk` columns at a time."""
    prefix = "decoder_" if "decoder_input_ids" in inputs else ""
    source = {name: value for name, value in inputs.items() if not name.startswith("decoder")}
    cache = model.init_cache(len(MASK), 16, encoder_outputs=model.encode(**source) if prefix else None)
    names, logits = (f"{prefix}input_ids", f"{prefix}attention_mask"), []
    for start in range(0, LENGTH, chunk):
        output = model(**{name: inputs[name][:, start : start + chunk] for name in names}, past_key_values=cache)
        cache = output.past_key_values
        logits.append(output.logits)
    return np.concatenate(logits, axis=1)[inputs[names[1]] == 1]


def assert_close(actual, desired):
    assert np.isfinite(np.asarray(desired)).all()
    np.testing.assert_allclose(actual, desired, rtol=0, atol=TOLERANCE)


def relative_error(actual, desired):
    return np.linalg.norm(actual - desired) / np.linalg.norm(desired)


def assert_matches(folder, model):
    """The checkpoint in `folder` gives the logits of the reference `model`."""
    inputs = batch(model.config)
    assert_close(real(jquant.load(folder)(**inputs)), expected(model, inputs))


def assert_same_model(folder, other):
    first, second = jquant.load(folder), jquant.load(other)
    assert first.spec == second.spec
    jax.tree.map(np.testing.assert_array_equal, nnx.state(first), nnx.state(second))


def rewritten(folder, *, without=(), tensors=None, **config):
    """Like `tiny.edited`, and without some keys of the config."""
    copy = tiny.edited(folder, tensors=tensors, **config)
    content = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps({key: content[key] for key in content if key not in without}))
    return copy


def renaming(*pairs):
    """For `tensors=`: applies each pattern and its replacement to the names. Each pattern must match."""

    def rename(tensors):
        for pattern, replacement in pairs:
            names = [name for name in tensors if re.search(pattern, name)]
            assert names, pattern
            tensors.update({re.sub(pattern, replacement, name): tensors.pop(name) for name in names})

    return rename
