"""A tiny model of each family, and each setting that changes its arithmetic."""

import dataclasses

from tests import tiny


@dataclasses.dataclass(frozen=True)
class Case:
    """A transformers class and its config. `switch` holds the settings that set it apart from its family's case."""

    architecture: str
    base: dict
    switch: dict = dataclasses.field(default_factory=dict)

    def build(self):
        return tiny.build(self.architecture, **self.base | self.switch)

    def with_head(self, architecture):
        return dataclasses.replace(self, architecture=architecture)

    def switched(self, **switch):
        return Case(self.architecture, self.base | self.switch, switch)


# All families share their matrix shapes where they can, and so their compiled kernels.
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
_PLAIN = _SIZES | {"intermediate_size": 128, "max_position_embeddings": 32}
_LLAMA = _PLAIN | {"num_key_value_heads": 2}
_HEADS = _LLAMA | {"head_dim": 16}
_TWO_KINDS = _HEADS | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 3,
    "query_pre_attn_scalar": 24,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_GPT = {"n_embd": 64, "n_head": 4, "n_layer": 1, "n_inner": 128, "n_positions": 32}
_SIDES = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 128}.items()
} | {"d_model": 64, "decoder_start_token_id": 2}
_BART = _SIDES | {"max_position_embeddings": 32}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
_T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}
_SPEECH = _SIZES | {"intermediate_size": 128}
_WAVEFORM = {"conv_dim": (32, 32), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 8}
_CONFORMER = {"feature_projection_input_dim": 32, "conv_depthwise_kernel_size": 3}
_CONFORMER |= {"left_max_position_embeddings": 4, "right_max_position_embeddings": 2}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VISION |= {"image_size": 8, "patch_size": 4}

FAMILIES = {
    "llama": Case("LlamaForCausalLM", _LLAMA),
    "mistral": Case("MistralForCausalLM", _LLAMA),
    "phi3": Case("Phi3ForCausalLM", _LLAMA),
    "qwen2": Case("Qwen2ForCausalLM", _LLAMA),
    "qwen3": Case("Qwen3ForCausalLM", _HEADS),
    "gemma": Case("GemmaForCausalLM", _HEADS),
    "gemma2": Case("Gemma2ForCausalLM", _TWO_KINDS),
    "gemma3_text": Case("Gemma3ForCausalLM", _TWO_KINDS),
    "gemma3": Case(
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _TWO_KINDS | {"vocab_size": tiny.VOCABULARY},
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
        },
    ),
    "mixtral": Case("MixtralForCausalLM", _LLAMA | _EXPERTS),
    "qwen3_moe": Case("Qwen3MoeForCausalLM", _HEADS | _EXPERTS | {"moe_intermediate_size": 64}),
    "phi": Case("PhiForCausalLM", _PLAIN),
    "gpt2": Case("GPT2LMHeadModel", _GPT),
    "gpt_bigcode": Case("GPTBigCodeForCausalLM", _GPT),
    "gptj": Case("GPTJForCausalLM", _GPT | {"rotary_dim": 8}),
    "codegen": Case("CodeGenForCausalLM", _GPT | {"rotary_dim": 8}),
    "gpt_neox": Case("GPTNeoXForCausalLM", _PLAIN),
    "opt": Case("OPTForCausalLM", _SIZES | {"ffn_dim": 128, "max_position_embeddings": 32}),
    "bloom": Case("BloomForCausalLM", _SIZES),
    "mpt": Case("MptForCausalLM", _SIZES),
    "falcon": Case("FalconForCausalLM", _SIZES),
    "t5": Case("T5ForConditionalGeneration", _T5),
    "mt5": Case("MT5ForConditionalGeneration", _T5),
    "umt5": Case("UMT5ForConditionalGeneration", _T5),
    "bart": Case("BartForConditionalGeneration", _BART),
    "mbart": Case("MBartForConditionalGeneration", _BART),
    "marian": Case("MarianMTModel", _BART),
    "pegasus": Case("PegasusForConditionalGeneration", _BART),
    "m2m_100": Case("M2M100ForConditionalGeneration", _BART | {"pad_token_id": 1}),
    "whisper": Case("WhisperForConditionalGeneration", _SIDES | {"num_mel_bins": 16, "max_source_positions": 12}),
    "wav2vec2": Case("Wav2Vec2ForCTC", _SPEECH | _WAVEFORM),
    "wav2vec2-bert": Case("Wav2Vec2BertForCTC", _SPEECH | _CONFORMER),
    "bert": Case("BertForMaskedLM", _PLAIN),
    "distilbert": Case("DistilBertForMaskedLM", _SIZES | {"hidden_dim": 128}),
    "roberta": Case("RobertaForMaskedLM", _PLAIN | {"pad_token_id": 1}),
    "camembert": Case("CamembertForMaskedLM", _PLAIN | {"pad_token_id": 1}),
    "xlm-roberta": Case("XLMRobertaForMaskedLM", _PLAIN | {"pad_token_id": 1}),
}

_FACTORS = {"short_factor": [1 + i / 8 for i in range(8)], "long_factor": [2.0 + i for i in range(8)]}
# Each has an original context of 8 positions, or of 32 where a shorter one would stretch every frequency alike.
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "longrope": _FACTORS | {"original_max_position_embeddings": 8},
}


def _rope(kind, **extra):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **SCALINGS.get(kind, {}), **extra}}


def _switches(family, *switches, **shared):
    """A case for each dict. One case may hold several settings, since each case costs four compilations."""
    for switch in switches:
        label = "+".join(v.get("rope_type", name) if isinstance(v, dict) else name for name, v in switch.items())
        yield f"{family}-{label}", FAMILIES[family].switched(**shared).switched(**switch)


_UNTIED, _TIED = {"tie_word_embeddings": False}, {"tie_word_embeddings": True}
_LOCAL_AND_GLOBAL = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}
_WIDE = {"original_max_position_embeddings": 16}

SWITCHES = [
    *_switches("llama", _TIED, {"attention_bias": True, "mlp_bias": True}, {"head_dim": 32, "num_key_value_heads": 1}),
    *_switches("llama", {"rms_norm_eps": 0.1, "hidden_act": "gelu"} | _rope("default", rope_theta=5e5)),
    *_switches("llama", _rope("linear"), _rope("llama3"), _rope("yarn", attention_factor=1.5)),
    *_switches("llama", _rope("yarn", mscale=2.0, mscale_all_dim=0.5, beta_fast=4.0, beta_slow=0.1, truncate=False)),
    *_switches("mistral", {"sliding_window": 3}),
    *_switches("phi3", {"sliding_window": 3, "partial_rotary_factor": 0.5}),
    *_switches("phi3", _rope("longrope", **_WIDE), **_WIDE),
    *_switches("qwen2", {"use_sliding_window": True}, sliding_window=3, max_window_layers=1, num_hidden_layers=2),
    *_switches("qwen3", {"attention_bias": True}),
    *_switches("gemma2", _CAPS | {"query_pre_attn_scalar": 12, "sliding_window": 5}),
    *_switches("gemma3_text", {"rope_parameters": _LOCAL_AND_GLOBAL, "final_logit_softcapping": 2.0}),
    *_switches("mixtral", {"num_experts_per_tok": 1, "sliding_window": 3}),
    *_switches("qwen3_moe", {"mlp_only_layers": [0]}),
    *_switches("qwen3_moe", {"decoder_sparse_step": 2, "norm_topk_prob": True}, num_hidden_layers=2),
    *_switches("phi", {"qk_layernorm": True, "partial_rotary_factor": 0.25}, _TIED),
    *_switches("gpt2", {"scale_attn_weights": False} | _UNTIED),
    *_switches("gpt2", {"scale_attn_by_inverse_layer_idx": True}, n_layer=2),
    *_switches("gpt_bigcode", {"multi_query": False, "scale_attn_weights": False}),
    *_switches("gptj", {"rotary_dim": 16}),
    *_switches("codegen", {"n_head": 8}),
    *_switches("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "attention_bias": False}),
    *_switches("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    *_switches(
        "opt", {"_remove_final_layer_norm": True}, {"layer_norm_elementwise_affine": False, "enable_bias": False}
    ),
    *_switches("bloom", {"num_attention_heads": 6}, hidden_size=96),
    *_switches("mpt", {"attn_config": {"clip_qkv": 1.0}}),
    *_switches("mpt", {"num_attention_heads": 6, "attn_config": {"softmax_scale": 0.5}}, hidden_size=96),
    *_switches("falcon", {"alibi": True, "bias": True}, {"multi_query": False, "parallel_attn": False}),
    *_switches("falcon", {"new_decoder_architecture": True}, num_kv_heads=2),
    *_switches("falcon", {"num_ln_in_parallel_attn": 1}, new_decoder_architecture=True, num_kv_heads=2),
    *_switches("t5", {"feed_forward_proj": "gated-gelu"} | _UNTIED, {"num_layers": 2}),
    *_switches("umt5", {"num_layers": 2} | _UNTIED),
    *_switches("bart", {"scale_embedding": True, "decoder_attention_heads": 2}, _UNTIED),
    *_switches("marian", {"scale_embedding": True, "activation_function": "swish"}),
    *_switches("marian", {"decoder_vocab_size": 140}, share_encoder_decoder_embeddings=False),
    *_switches("m2m_100", {"scale_embedding": False}),
    *_switches("wav2vec2", {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}),
    *_switches("wav2vec2", {"adapter_attn_dim": 16, "num_conv_pos_embeddings": 7}, do_stable_layer_norm=True),
    *_switches("wav2vec2-bert", {"position_embeddings_type": None, "add_adapter": True}),
    *_switches("wav2vec2-bert", {"use_intermediate_ffn_before_adapter": True}, add_adapter=True, output_hidden_size=32),
    *_switches("bert", _UNTIED | {"hidden_act": "relu"}),
    *_switches("roberta", {"pad_token_id": 2, "hidden_act": "relu"}),
]
