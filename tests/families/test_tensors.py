"""Old spellings, stored buffers, layouts of experts, and tied matrices."""

import numpy as np
import pytest
import safetensors.numpy

import jquant
from jquant.errors import CheckpointError
from tests import tiny
from tests.families import harness
from tests.families.cases import FAMILIES
from tests.families.harness import renaming


def adding(*names):
    return lambda tensors: tensors.update({name: np.ones((1, 2), np.int64) for name in names})


def copying(source, *names):
    return lambda tensors: tensors.update({name: tensors[source].copy() for name in names})


def names_in(folder):
    return list(safetensors.numpy.load_file(folder / "model.safetensors"))


SAME = {
    "gamma-beta": ("bert", renaming(("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))),
    "no-prefix": ("gpt2", renaming((r"^transformer\.", ""))),
    "opt-no-prefix": ("opt", renaming((r"^model\.", ""))),
    "extra-prefix": ("llama", renaming(("^", "model."))),
    "bert-extras": (
        "bert",
        adding("bert.embeddings.position_ids", "bert.pooler.dense.weight", "cls.seq_relationship.bias"),
    ),
    "gpt2-masks": ("gpt2", adding("transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias")),
    "gptj-masks": ("gptj", adding("transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias")),
    "codegen-mask": ("codegen", adding("transformer.h.0.attn.causal_mask")),
    "neox-masks": ("gpt_neox", adding("gpt_neox.layers.0.attention.bias", "gpt_neox.layers.0.attention.masked_bias")),
    "frequencies": ("llama", adding("model.layers.0.self_attn.rotary_emb.inv_freq")),
    "bart-versions": ("bart", adding("model.encoder.version", "model.decoder.version")),
    "m2m-sinusoids": ("m2m_100", adding("model.encoder.embed_positions.weights")),
    "t5-cross-bias": ("t5", adding("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight")),
    "t5-copies": (
        "t5",
        copying("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"),
    ),
    "bart-decoder-table": ("bart", renaming(("shared", "decoder.embed_tokens"))),
    "bart-encoder-table": ("bart", renaming(("shared", "encoder.embed_tokens"))),
    "table-as-head": ("gpt2", renaming(("transformer.wte", "lm_head"))),
    "bias-on-decoder": ("roberta", renaming((r"lm_head\.bias", "lm_head.decoder.bias"))),
}


@pytest.mark.parametrize(("name", "edit"), SAME.values(), ids=SAME)
def test_other_spellings_give_the_same_model(name, edit):
    _, folder = harness.family(name)
    harness.assert_same_model(tiny.edited(folder, tensors=edit), folder)


def test_weight_norm_in_both_spellings():
    model, folder = harness.family("wav2vec2")
    stem = "wav2vec2.encoder.pos_conv_embed.conv."
    state = model.state_dict()
    parts = [state[f"{stem}parametrizations.weight.original{index}"].numpy() for index in range(2)]

    def spelled(*names):
        def edit(tensors):
            for name in [name for name in tensors if name.startswith(stem) and "weight" in name]:
                del tensors[name]
            tensors.update({stem + name: part for name, part in zip(names, parts, strict=False)})

        return tiny.edited(folder, tensors=edit)

    harness.assert_matches(spelled("weight_g", "weight_v"), model)
    harness.assert_matches(spelled("parametrizations.weight.original0", "parametrizations.weight.original1"), model)
    with pytest.raises(CheckpointError, match=r"missing .*weight_v"):
        jquant.load(spelled("weight_g"))


@pytest.mark.parametrize(
    ("name", "sign"),
    [("mixtral", "experts.gate_up_proj"), ("qwen3_moe", "experts.gate_up_proj"), ("gemma3", "model.language_model.")],
)
def test_the_layout_that_transformers_holds_in_memory(name, sign):
    model, folder = harness.family(name)
    other = tiny.save(model, save_original_format=False)
    assert [any(sign in tensor for tensor in names_in(each)) for each in (folder, other)] == [False, True]
    harness.assert_same_model(other, folder)


def test_experts_are_quantized():
    experts = jquant.load(harness.family("mixtral")[1], quantize="int4").decoder.blocks[0].experts
    assert experts.up.is_quantized and experts.down.is_quantized and not experts.router.is_quantized


@pytest.mark.parametrize(
    ("name", "table", "claimed"),
    [("t5", "shared", True), ("t5", "shared", False), ("gemma", "model.embed_tokens", True)],
)
def test_a_head_that_differs_is_used_whatever_the_config_says(name, table, claimed):
    model, folder = harness.family(name)

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors[f"{table}.weight"][::-1].copy()

    folder = harness.rewritten(folder, without=["scale_decoder_outputs"], tensors=add_head, tie_word_embeddings=claimed)
    reference = harness.reference(type(model), folder)
    assert not reference.lm_head.weight.equal(reference.get_input_embeddings().weight)
    harness.assert_matches(folder, reference)


@pytest.mark.parametrize("name", ["gemma", "t5", "mt5", "bart", "bert"])
def test_an_untied_model_needs_its_head(name):
    with pytest.raises(CheckpointError, match=r"missing .*(lm_head|decoder)\.weight"):
        jquant.load(tiny.edited(harness.family(name)[1], tie_word_embeddings=False))


@pytest.mark.parametrize(
    "case", [FAMILIES["llama"].switched(tie_word_embeddings=True), FAMILIES["t5"]], ids=["llama", "t5"]
)
def test_a_tied_table_is_quantized_and_saved_once(case, tmp_path):
    reference, folder = harness.checkpoint(case)
    model, inputs = jquant.load(folder, quantize="int8"), harness.batch(reference.config)
    jquant.save(model, tmp_path / "saved")
    np.testing.assert_array_equal(
        harness.real(jquant.load(tmp_path / "saved")(**inputs)), harness.real(model(**inputs))
    )
    saved = {}
    for file in (tmp_path / "saved").glob("*.safetensors"):
        saved |= safetensors.numpy.load_file(file)
    layers = {name.split(".")[0] for name, tensor in saved.items() if tensor.shape[:1] == (tiny.VOCABULARY,)}
    assert model.embedding.is_quantized and layers == {"embedding"}


@pytest.mark.parametrize("name", FAMILIES)
def test_stray_and_missing_tensors_are_errors(name):
    _, folder = harness.family(name)
    victim = next(tensor for tensor in names_in(folder) if ".0." in tensor and "vision" not in tensor)
    with pytest.raises(CheckpointError, match="missing"):
        jquant.load(tiny.edited(folder, tensors=lambda tensors: tensors.pop(victim)))
    with pytest.raises(CheckpointError, match="unused"):
        jquant.load(tiny.edited(folder, tensors=copying(victim, victim.replace(".0.", ".7.", 1))))
