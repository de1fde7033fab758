"""Checkpoints that came with their own code, made by renaming the weights and settings of a native twin."""

import functools
import json

import numpy as np
import pytest
from transformers.models.mpt import modeling_mpt

from tests import tiny
from tests.families import harness
from tests.families.cases import FAMILIES

SLOW = pytest.mark.slow
OLD_PHI = {"n_embd": 64, "n_head": 4, "n_inner": 128, "n_layer": 1, "n_positions": 32, "rotary_dim": 8}
OLD_PHI |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "tie_word_embeddings": False}
OLD_PHI |= {"vocab_size": 100, "pad_vocab_size_multiple": tiny.VOCABULARY}
FLAT = [("embed_tokens", "layers.E.wte"), (r"layers\.0", "layers.1"), (r"layers\.E", "layers.0"), (r"^model\.", "")]
FLAT += [("final_layernorm", "layers.2.ln"), ("lm_head", "layers.2.linear")]
NESTED = [("model.embed_tokens", "transformer.embd.wte"), ("model.layers", "transformer.h")]
NESTED += [("lm_head", "lm_head.linear"), ("model.final_layernorm", "lm_head.ln")]
MIXFORMER = {"model_type": "mixformer-sequential", "architectures": ["MixFormerSequentialForCausalLM"]}
MIXFORMER |= {"architecture": {"block_cls": "parallel", "mixer": {}, "mlp": {"mlp_cls": "mlp"}}}


def with_config(folder, config, tensors=None):
    copy = tiny.edited(folder, tensors=tensors)
    # The code that the config points to fails the test if it is ever run.
    (copy / "remote.py").write_text("raise SystemExit('remote code ran')")
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (copy / "config.json").write_text(json.dumps({"vocab_size": tiny.VOCABULARY, "auto_map": remote} | config))
    return copy


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"model_type": "phi-msft", "architectures": ["PhiForCausalLM"], "n_head_kv": None}, NESTED),
        ({"model_type": "phi", "architectures": ["PhiForCausalLM"]}, NESTED),
        (MIXFORMER, FLAT),
        (MIXFORMER, [*FLAT, ("fc1", "fc_in"), ("fc2", "fc_out")]),
    ],
    ids=["phi-msft", "phi", "mixformer", "earliest-mixformer"],
)
def test_old_phi(config, names):
    twin, folder = harness.family("phi")

    def convert(tensors):
        for kind in ("weight", "bias"):
            parts = [tensors.pop(f"model.layers.0.self_attn.{part}_proj.{kind}") for part in "qkv"]
            tensors[f"model.layers.0.mixer.Wqkv.{kind}"] = np.concatenate(parts)
        tensors["model.layers.0.mixer.rotary_emb.inv_freq"] = np.ones(4, np.float32)
        harness.renaming(("self_attn.dense", "mixer.out_proj"), ("input_layernorm", "ln"), *names)(tensors)

    harness.assert_matches(with_config(folder, OLD_PHI | config, convert), twin)


@pytest.mark.parametrize(
    ("config", "switch"),
    [
        pytest.param({"model_type": "RefinedWebModel", "multi_query": True, "parallel_attn": True}, {}, id="7b"),
        pytest.param({"model_type": "falcon", "multi_query": True, "parallel_attn": True}, {}, id="renamed-7b"),
        pytest.param(
            {"model_type": "RefinedWeb", "n_head_kv": 2, "parallel_attn": True},
            {"new_decoder_architecture": True, "num_kv_heads": 2},
            id="40b",
        ),
        pytest.param(
            {"model_type": "RefinedWebModel", "alibi": True, "bias": True},
            {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
            id="rw-1b",
            marks=SLOW,
        ),
    ],
)
def test_rw(config, switch):
    twin, folder = harness.checkpoint(FAMILIES["falcon"].switched(**switch))
    sizes = {"architectures": ["RWForCausalLM"], "hidden_size": 64, "n_head": 4, "n_layer": 1}
    harness.assert_matches(with_config(folder, sizes | config), twin)


@pytest.mark.parametrize("steepest", [8, pytest.param(16, marks=SLOW)])
def test_original_mpt(steepest, monkeypatch):
    twin, folder = harness.family("mpt")
    # transformers passes over alibi_bias_max, which the long-context MPT models set.
    build = functools.partial(modeling_mpt.build_mpt_alibi_tensor, alibi_bias_max=steepest)
    monkeypatch.setattr(
        type(twin.transformer), "build_mpt_alibi_tensor", lambda _, heads, length, **__: build(heads, length)
    )
    options = {"alibi": True, "alibi_bias_max": steepest, "attn_impl": "triton", "attn_pdrop": 0, "clip_qkv": None}
    config = {"model_type": "mpt", "architectures": ["MPTForCausalLM"], "attn_config": options, "learned_pos_emb": True}
    config |= {"d_model": 64, "n_heads": 4, "n_layers": 1, "expansion_ratio": 4, "no_bias": True, "logit_scale": None}
    harness.assert_matches(with_config(folder, config | {"init_config": {"name": "kaiming_normal_"}}), twin)


def test_codegen2_has_eight_shards():
    _, folder = harness.family("codegen")

    def reshard(tensors):
        name = "transformer.h.0.attn.qkv_proj.weight"
        sections = tensors[name].reshape(4, 3, 16, 64).swapaxes(0, 1)
        tensors[name] = sections.reshape(3, 8, 8, 64).swapaxes(0, 1).reshape(192, 64)

    harness.assert_same_model(tiny.edited(folder, tensors=reshard, head_dim=128), folder)
