"""Tiny random transformers checkpoints, with weights large enough for every setting to matter."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)

VOCABULARY = 131
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 96}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_FOLDER = tempfile.TemporaryDirectory(prefix="jquant-tests-")


def build(architecture, seed=0, **config):
    """A float32 PyTorch model of this class, with no parameter left at a neutral value."""
    model_class = getattr(transformers, architecture)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**_TOKENS | config, attn_implementation="eager")).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                fan_in = parameter.shape[-1] if parameter.ndim == 2 or "experts" in name else parameter[0].numel()
                parameter.normal_(std=1.5 * fan_in**-0.5)
    return model.requires_grad_(False)


def save(model, **options):
    """A new folder that holds the model, and that lasts as long as the process."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    model.save_pretrained(folder, **options)
    return folder


@functools.cache
def llama():
    """A shared model and its folder; leave both as they are."""
    model = build("LlamaForCausalLM", **LLAMA)
    return model, save(model)


@functools.cache
def gpt2():
    model = build("GPT2LMHeadModel", **GPT2)
    return model, save(model)


def edited(folder, *, tensors=None, **config):
    """A copy of a checkpoint with other config values, and with `tensors(dict)` applied to its tensors in place."""
    copy = Path(shutil.copytree(folder, tempfile.mkdtemp(dir=_FOLDER.name), dirs_exist_ok=True))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | config))
    if tensors is not None:
        content = safetensors.numpy.load_file(copy / "model.safetensors")
        tensors(content)
        safetensors.numpy.save_file(content, copy / "model.safetensors")
    return copy


def token_ids(*shape, seed=0):
    """Ids that are no special token."""
    return np.random.default_rng(seed).integers(3, VOCABULARY, shape)


def left_padded(rows, pad=0):
    """Ids and a mask for rows of different lengths."""
    width = max(map(len, rows))
    ids = np.array([[pad] * (width - len(row)) + list(row) for row in rows])
    return ids, np.array([[0] * (width - len(row)) + [1] * len(row) for row in rows])
