"""Each decoder against an independent packer."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
from jquant.errors import CheckpointError, SchemeError, UnsupportedModelError
from jquant.nn.layer import layers
from jquant.nn.weights import parts_of
from jquant_kernels.samples import relative_error
from tests import tiny
from tests.checkpoints import packers
from tests.checkpoints.harness import (
    assert_same_values,
    quantized,
    quantized_llama,
    reference_logits,
    rewritten,
    small_llama,
)
from tests.checkpoints.packers import PACKERS
from tests.families.harness import family

IDS = tiny.token_ids(2, 6)
QUERY = "model.layers.0.self_attn.q_proj"
_DYNAMIC = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "is_dynamic": True}
_DOWN_TOKENS = {"ch_axis": 0, "scale_format": "e8m0", "scale_calculation_mode": "even"}
_ALWAYS_RUN = ("gptq4-ordered", "quark-w8a8", "compressed-w8a8", "compressed-fp8", "fp8-blocks")


def load(folder, **options):
    return jquant.load(folder, **{"backend": "reference"} | options)


def with_settings(name, change):
    """The packed checkpoint with `change(quantization_config)` applied."""
    settings = json.loads(json.dumps(PACKERS[name].config))
    change(settings)
    return tiny.edited(quantized_llama(name)[0], quantization_config=settings)


@pytest.mark.parametrize("name", PACKERS)
def test_weights_are_exact_and_stay_packed(name):
    folder, floats, _ = quantized_llama(name)
    model = load(folder)
    assert_same_values(model, load(floats))
    assert [layer.is_quantized for _, layer in layers(model) if layer.role == "dense"] == [True] * 4
    assert model.head.output is None


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in _ALWAYS_RUN else pytest.mark.slow) for n in PACKERS])
def test_logits_match_pytorch_with_the_declared_rounding(name):
    folder, _, packed = quantized_llama(name)
    expected = reference_logits(small_llama()[0], packed, IDS)
    logits = jquant.load(folder, round_activations=False)(IDS).logits
    assert np.median(np.abs(logits - expected)) < 1e-5
    if packed[QUERY].inputs:
        unrounded = {path: dataclasses.replace(layer, inputs=None) for path, layer in packed.items()}
        assert np.median(np.abs(reference_logits(small_llama()[0], unrounded, IDS) - expected)) > 1e-3


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("gpt2", "gptq4-ordered"),
        ("gptj", "quanto-w8a8"),
        ("gpt_neox", "quanto4"),
        ("bloom", "nf4"),
        ("t5", "awq-gemm"),
        ("bert", "gptq3"),
        ("whisper", "compressed4-ordered"),
        ("mixtral", "gptq4-ordered"),
        ("mixtral", "awq-gemm"),
        ("mixtral", "compressed-fp8"),
    ],
)
def test_each_kind_of_rule_is_exact_on_packed_layers(model_type, name):
    folder, floats, packed = quantized(family(model_type)[1], PACKERS[name], input_first=model_type == "gpt2")
    assert packed
    assert_same_values(load(folder), load(floats))


def test_experts_keep_their_own_orders():
    folder, floats, _ = quantized(family("mixtral")[1], PACKERS["gptq4-ordered"])
    assert relative_error(jquant.load(folder, round_activations=False)(IDS).logits, load(floats)(IDS).logits) < 1e-5


def test_only_parts_that_differ_stay_separate():
    def count(name):
        return len(parts_of(load(quantized_llama(name)[0]).decoder.blocks[0].attention.qkv.stored_weight()))

    assert [count(name) for name in ("gptq3", "compressed-w8a8", "gptq4-ordered", "compressed-fp8")] == [1, 1, 3, 3]


def test_a_float_projection_is_fused_with_packed_ones():
    folder, _, packed = quantized(small_llama()[1], PACKERS["awq-gemm"], chosen=lambda name: "q_proj" in name)
    assert relative_error(load(folder)(IDS).logits, reference_logits(small_llama()[0], packed, IDS)) < 1e-5


def test_a_quantized_head_is_used_in_place_of_the_table():
    folder, floats, _ = quantized(tiny.llama()[1], PACKERS["quanto2"], chosen=lambda name: "lm_head" in name)
    model = load(tiny.edited(folder, tie_word_embeddings=True))
    assert model.head.output.is_quantized and model.head.output.activations == "precise"
    assert_same_values(model, load(floats))


def test_quanto_inputs_that_are_still_rounded_keep_their_scale():
    folder, _, packed = quantized(family("opt")[1], PACKERS["quanto-w8a8"])
    block, norm = "model.decoder.layers.0", {"weights": "none", "activations": "qint8"}
    scales = {f"{block}.final_layer_norm.{side}_scale": np.float32(0.25) for side in ("input", "output")}
    folder = rewritten(folder, lambda tensors: tensors.update(scales))
    entries = dict.fromkeys(packed, PACKERS["quanto-w8a8"].config) | {f"{block}.final_layer_norm": norm}
    (folder / "quanto_qmap.json").write_text(json.dumps(entries))
    ours = load(folder).decoder.blocks[0]
    (up,), (down,) = (parts_of(layer.stored_weight()) for layer in (ours.feed_forward.up, ours.feed_forward.down))
    assert up.inputs.scale == 0.25 and down.inputs.scale == packed[f"{block}.fc1"].tensors["output_scale"]
    normalized = np.asarray(ours.feed_forward_norm(jnp.linspace(-1, 1, 64)))
    assert normalized.any() and not (normalized % 0.25).any()


@pytest.mark.parametrize("is_excluded", [False, True])
def test_quark_rounds_outputs_by_its_cache_config(is_excluded):
    key, packer = "model.layers.0.self_attn.k_proj", PACKERS["quark-fp8"]
    outputs = {"output_tensors": {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}}
    cached = {"*k_proj": packer.config["global_quant_config"] | outputs}
    settings = packer.config | {"kv_cache_quant_config": cached, "exclude": ["*.k_proj"] * is_excluded}
    folder, *_ = quantized(small_llama()[1], packer, chosen=lambda name: ("mlp" if is_excluded else key) in name)
    scale = {f"{key}.output_scale": np.float32(0.25)}
    model = load(rewritten(folder, lambda tensors: tensors.update(scale), quantization_config=settings))
    (part,) = (p for p in model.decoder.blocks[0].attention.qkv.export()[0].parts if p.outputs is not None)
    assert part.outputs.scale.max() == 0.25
    assert isinstance(part.weight, np.ndarray) == is_excluded


def test_quark_biases_are_decoded_though_the_config_is_silent():
    codes = np.arange(64, dtype=np.int8)
    bias = {"bias": codes, "bias_scale": np.float32(0.5), "bias_zero_point": np.int8(3)}
    folder = rewritten(quantized_llama("quark-w8a8")[0], lambda t: t.update({f"{QUERY}.{k}": bias[k] for k in bias}))
    np.testing.assert_array_equal(load(folder).decoder.blocks[0].attention.qkv.export()[1][:64], (codes - 3) / 2)


def test_cache_scales_round_keys_and_values_but_not_queries():
    scales = {"model.layers.0.self_attn.k_scale": np.float32(2), "model.layers.0.self_attn.v_scale": np.float32(3)}
    folder = rewritten(quantized_llama("fp8-blocks")[0], lambda tensors: tensors.update(scales))
    (part,) = parts_of(load(folder).decoder.blocks[0].attention.qkv.stored_weight())
    assert part.outputs.scale.tolist() == [0] * 64 + [2] * 32 + [3] * 32


def test_layers_take_their_own_settings():
    def mixed(general, special, settings):
        def pack(name, *shape):
            return PACKERS[special if "down_proj" in name else general](name, *shape)

        pack.config = PACKERS[general].config | settings
        folder, floats, _ = quantized(small_llama()[1], pack)
        assert_same_values(load(folder), load(floats))

    mixed("gptq2", "gptq8-rows", {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": -1}}})
    special = PACKERS["quark-fp8"].config["global_quant_config"]
    mixed("quark-int4-order", "quark-fp8", {"layer_quant_config": {"*down_proj": special}})
    general, special = (PACKERS[n].config["config_groups"]["group_0"] for n in ("compressed4", "compressed-fp8"))
    groups = {"a": general, "b": special | {"targets": ["re:.*down_proj"]}}
    mixed("compressed4", "compressed-fp8", {"format": "mixed-precision", "config_groups": groups})


def test_old_gptq_files_have_their_settings_apart_and_zero_biases():
    folder, floats, packed = quantized(tiny.llama()[1], PACKERS["gptq4-symmetric"])
    biases = {f"{name}.bias": np.zeros(len(layer.weight), np.float16) for name, layer in packed.items()}
    folder = rewritten(folder, lambda tensors: tensors.update(biases), quantization_config=None)
    with pytest.raises(CheckpointError, match=r"quantize_config\.json"):
        load(folder)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "sym": True}))
    assert_same_values(load(folder), load(floats))


@pytest.mark.parametrize(("version", "label", "cure"), [(2, "gptq", "'gptq_v2'"), (1, "gptq_v2", "'gptq'")])
def test_mislabelled_gptq_zeros_do_not_load_shifted(version, label, cure):
    packer = packers.gptq(4, 32, version=version, symmetric=True)
    folder = quantized(small_llama()[1], packer)[0]
    with pytest.raises(CheckpointError, match=f"mislabelled; set checkpoint_format to {cure}"):
        load(tiny.edited(folder, quantization_config=packer.config | {"checkpoint_format": label}))


def test_a_mislabelled_quark_order_differs_from_the_float_model():
    model = load(with_settings("quark-int4-order", lambda s: s["export"].update(pack_method="reorder")))
    with pytest.raises(AssertionError, match="Mismatched"):
        assert_same_values(model, load(quantized_llama("quark-int4-order")[1]))


def group(settings):
    return settings["config_groups"]["group_0"]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gptq2", lambda s: s.update(quant_method="hqq"), "hqq"),
        ("gptq2", lambda s: s.update(checkpoint_format="marlin"), "marlin"),
        ("gptq2", lambda s: s.update(bits=5), "bits to 5"),
        ("gptq2", lambda s: s.update(pack_dtype="int16"), "int16"),
        ("awq-gemm", lambda s: s.update(version="gemv_fast"), "gemv_fast"),
        ("nf4", lambda s: s.update(load_in_8bit=True), "load_in_8bit"),
        ("quark-fp8", lambda s: s["export"].update(weight_format="fake_quantized"), "fake_quantized"),
        ("quark-fp8", lambda s: s["global_quant_config"].update(weight=[{}, {}]), "two stages"),
        ("quark-fp8", lambda s: s["global_quant_config"]["weight"].update(dtype="fp6_e2m3"), "fp6_e2m3"),
        ("quark-fp8", lambda s: s["global_quant_config"]["weight"].update(ch_axis=1), "ch_axis 1"),
        ("quark-fp8", lambda s: s["global_quant_config"]["weight"].update(is_dynamic=True), "dynamic weights"),
        ("quark-fp8", lambda s: s.update(layer_type_quant_config={"Linear": {"input_tensors": _DYNAMIC}}), "float w"),
        ("quark-fp8", lambda s: s.update(layer_quant_config={"lm_head": {"output_tensors": _DYNAMIC}}), "float w"),
        ("quark-fp8", lambda s: s["global_quant_config"].update(input_tensors=_DYNAMIC | _DOWN_TOKENS), "ch_axis 0"),
        ("quark-fp8", lambda s: s.update(kv_cache_post_rope=True), "kv_cache_post_rope"),
        ("quark-fp8", lambda s: s.update(algo_config=[{"name": "rotation", "r4": True}]), "rotations"),
        ("compressed4", lambda s: s.update(format="nvfp4-pack-quantized"), "nvfp4"),
        ("compressed4", lambda s: s.update(sparsity_config={"format": "sparse-24"}), "sparsity_config"),
        ("compressed4", lambda s: s.update(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ("compressed4", lambda s: s.update(kv_cache_scheme={"num_bits": 8}), "kv_cache_scheme"),
        ("compressed-w8a8", lambda s: group(s)["input_activations"].update(strategy="tensor"), "dynamic int8 per-ten"),
    ],
)
def test_other_variants_are_refused_by_name(name, change, named):
    with pytest.raises(UnsupportedModelError, match=named):
        load(with_settings(name, change))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gptq2", lambda s: s.update(bits=4), "4 bits"),
        ("gptq2", lambda s: s.update(group_size=16), "scales has shape"),
        ("gptq2", lambda s: s.update(group_size=0), "group_size"),
        ("gptq2", lambda s: s.update(dynamic={"(": {}}), "unusable pattern"),
        ("gptq2", lambda s: s.update(dynamic={"(a{9999}){9999}": {}}), "too large"),
        ("awq-gemm", lambda s: s.update(version="gemv"), "qzeros has shape"),
        ("awq-gemv", lambda s: s.update(group_size=40), "groups of 40"),
        ("compressed4", lambda s: group(s)["weights"].update(symmetric=False), "missing .*weight_zero_point"),
        ("compressed4", lambda s: group(s).update(targets=["Conv2d"]), "targets"),
        ("compressed-fp8", lambda s: group(s).pop("input_activations"), "input_scale would be unused"),
        ("quark-w8a8", lambda s: s["global_quant_config"]["weight"].update(dtype="uint8"), "dtype int8"),
        ("fp8-blocks", lambda s: s.update(weight_block_size=[128, 128]), "weight_scale_inv has shape"),
        ("nf4", lambda s: s.update(PACKERS["gptq2"].config), "no layer is"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_an_error(name, change, named):
    with pytest.raises(CheckpointError, match=named):
        load(with_settings(name, change))


@pytest.mark.parametrize(
    ("name", "suffix", "value", "named"),
    [
        ("gptq4-ordered", "g_idx", 0, "does not form groups"),
        ("gptq4-ordered", "scales", np.nan, "not finite"),
        ("compressed-fp8", "input_scale", 0, "input_scale is 0"),
        ("compressed-w4a8", "weight", 100, "does not fit in 4 bits"),
    ],
)
def test_impossible_values_are_errors(name, suffix, value, named):
    with pytest.raises(CheckpointError, match=named):
        load(rewritten(quantized_llama(name)[0], lambda tensors: tensors[f"{QUERY}.{suffix}"].fill(value)))


@pytest.mark.parametrize("name", ["gptq2", "quanto4"])
def test_a_quantized_checkpoint_is_not_quantized_again(name):
    with pytest.raises(SchemeError, match="already quantized"):
        load(quantized_llama(name)[0], quantize="int8")
