"""Which families there are, what they refuse, and how to add one."""

import re
from pathlib import Path

import pytest
import transformers
from flax import nnx

import jquant
from jquant.converters import FAMILIES
from jquant.errors import CheckpointError, UnsupportedModelError
from tests import tiny
from tests.families import cases, harness

DOCS = Path(__file__).parents[2] / "docs"
LEGACY = {"RefinedWeb", "RefinedWebModel", "mixformer-sequential", "phi-msft"}


def test_the_support_table_is_the_registry():
    table = (DOCS / "models.md").read_text().split("## Supported families")[1].split("\n## ")[0]
    rows = [[re.findall("`(.+?)`", cell) for cell in line.split("|")] for line in table.splitlines()[4:] if "|" in line]
    listed = {model_type: set(row[3]) for row in rows for model_type in row[2]}
    assert listed == {name: set(family.architectures) for name, family in FAMILIES.items()}


def test_every_family_has_a_case():
    assert set(cases.FAMILIES) | LEGACY == set(FAMILIES)


def test_the_class_names_exist():
    names = {name for model_type in cases.FAMILIES for name in FAMILIES[model_type].architectures}
    old = {"T5WithLMHeadModel", "RWForCausalLM", "MPTForCausalLM", "MPTModel"}
    assert names - set(dir(transformers)) == old


def test_the_documented_tree():
    listing = (DOCS / "models.md").read_text().split("```text\n")[1].split("```")[0]
    _, state = nnx.split(jquant.load(harness.family("llama")[1]))
    paths = {".".join(map(str, path)) for path, _ in nnx.to_flat_state(state)}
    assert paths == {line.split()[0] for line in listing.splitlines()}


def test_the_documented_family_of_ones_own():
    reference = tiny.build("Starcoder2ForCausalLM", **cases.FAMILIES["llama"].base, sliding_window=3)
    folder = tiny.save(reference)
    with pytest.raises(UnsupportedModelError, match="starcoder2"):
        jquant.load(folder)
    try:
        exec((DOCS / "adding-a-family.md").read_text().split("```python\n")[1].split("```")[0], {})
        harness.assert_matches(folder, reference)
    finally:
        FAMILIES.pop("starcoder2", None)


REFUSED = [
    ("llama", {"hidden_act": "mish"}, "mish"),
    ("llama", {"is_causal": False}, "is_causal"),
    ("gemma3", {"is_causal": False}, "is_causal"),
    ("bart", {"is_causal": False}, "is_causal"),
    ("bert", {"is_causal": True}, "is_causal"),
    ("llama", {"rope_interleaved": True}, "rope_interleaved"),
    ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ("llama", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
    ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk"),
    ("qwen3", {"layer_types": ["linear_attention"]}, "layer_types"),
    ("gemma", {"use_bidirectional_attention": True}, "bidirectional"),
    ("gemma3_text", {"attn_logit_softcapping": 5.0}, "softcapping"),
    ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ("gptj", {"scale_attn_weights": False}, "scale_attn_weights"),
    ("bloom", {"apply_residual_connection_post_layernorm": True}, "residual"),
    ("falcon", {"new_decoder_architecture": True, "parallel_attn": False}, "parallel_attn"),
    ("mpt", {"attn_config": {"alibi": False}}, "alibi"),
    ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln"),
    ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm"),
    ("mpt", {"logit_scale": 0.5}, "logit_scale"),
    ("mpt", {"norm_type": "rmsnorm"}, "norm_type"),
    ("bart", {"normalize_before": True}, "normalize_before"),
    ("whisper", {"scale_embedding": True}, "scale_embedding"),
    ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
    ("roberta", {"is_decoder": True}, "is_decoder"),
    ("wav2vec2", {"add_adapter": True}, "add_adapter"),
    ("wav2vec2-bert", {"position_embeddings_type": "rotary"}, "position_embeddings_type"),
]


@pytest.mark.parametrize(("name", "config", "message"), REFUSED, ids=[f"{r[0]}-{r[2]}" for r in REFUSED])
def test_settings_that_are_not_implemented_are_refused(name, config, message):
    with pytest.raises(UnsupportedModelError, match=message):
        jquant.load(tiny.edited(harness.family(name)[1], **config))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("gpt2", {"n_head": 5}, "5 heads"),
        ("llama", {"num_key_value_heads": 3}, "3 key"),
        ("mistral", {"sliding_window": 0}, "window"),
        ("mixtral", {"num_experts_per_tok": 5}, "4 experts"),
    ],
)
def test_impossible_configs(name, config, message):
    with pytest.raises(CheckpointError, match=message):
        jquant.load(tiny.edited(harness.family(name)[1], **config))
