"""Wav2Vec2 in both norm layouts, with the language adapters of MMS."""

from typing import Any

from jquant import specs
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, conv_windows, each_block, fuse, weight_normalized, within
from jquant.converters.settings import activation, attention, feed_forward, require


def feed_forward_rules(target: str, source: str) -> Rules:
    return within(target, source, {"up": "intermediate_dense", "down": "output_dense"})


_BLOCK_RULES: Rules = {
    "attention.qkv": fuse("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    "attention.output": "attention.out_proj",
    **feed_forward_rules("feed_forward", "feed_forward"),
    **dict.fromkeys(("attention_norm", "attention_post_norm"), "layer_norm"),
    **dict.fromkeys(("feed_forward_norm", "feed_forward_post_norm"), "final_layer_norm"),
    "adapter_norm": "adapter_layer.norm",
    "adapter.up": "adapter_layer.linear_1",
    "adapter.down": "adapter_layer.linear_2",
}


def speech_encoder(checkpoint: Checkpoint, stack: specs.StackSpec, rules: Rules) -> Conversion:
    """The stack with a CTC head, if that is the task. What only training uses is passed over."""
    head = specs.Classifier(num_labels=checkpoint.config.vocab_size) if checkpoint.task == "ctc" else None
    return Conversion(
        specs.ModelSpec(vocabulary=None, encoder=stack, head=head),
        rules | {"encoder.frontend.projection": "feature_projection.projection", "head.output": "lm_head"},
        ignored=("masked_spec_embed", "quantizer.*", "project_q.*", "project_hid.*", "lm_head.*"),
    )


def _frontend(config: Any, norm: specs.Norm) -> specs.Waveform:
    require(config, feat_extract_norm=("group", "layer"))
    layers = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
    return specs.Waveform(
        layers=tuple(specs.ConvLayer(channels=channels, size=size, stride=stride) for channels, size, stride in layers),
        bias=config.conv_bias,
        activation=activation(config.feat_extract_activation),
        normalized="time" if config.feat_extract_norm == "group" else "channels",
        feature_norm=norm,
        position_size=config.num_conv_pos_embeddings,
        position_groups=config.num_conv_pos_embedding_groups,
        norm=None if config.do_stable_layer_norm else norm,
    )


@register(
    "wav2vec2",
    {"Wav2Vec2ForCTC": "ctc", "Wav2Vec2Model": "bare", "Wav2Vec2ForPreTraining": "bare"},
    prefixes=("wav2vec2.",),
)
def wav2vec2(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, add_adapter=False)
    norm, stable = specs.LayerNorm(epsilon=config.layer_norm_eps), config.do_stable_layer_norm
    block = (specs.pre_norm if stable else specs.post_norm)(
        norm,
        attention=attention(config.hidden_size, config.num_attention_heads, causal=False),
        feed_forward=feed_forward(config.intermediate_size, config.hidden_act),
    )
    if stable and config.adapter_attn_dim:
        adapter = specs.pre_norm(specs.LayerNorm(epsilon=1e-5), adapter=feed_forward(config.adapter_attn_dim, "relu"))
        block = specs.BlockSpec(stages=block.stages + adapter.stages)
    stack = specs.StackSpec(
        width=config.hidden_size,
        frontend=_frontend(config, norm),
        blocks=(block,) * config.num_hidden_layers,
        final_norm=norm if stable else None,
    )
    positions = "encoder.pos_conv_embed.conv"
    rules = each_block("encoder", "encoder.layers", config.num_hidden_layers, _BLOCK_RULES) | {
        "encoder.frontend.feature_norm": "feature_projection.layer_norm",
        "encoder.frontend.positions": positions
        if checkpoint.tensors.has_weight(positions)
        else weight_normalized(positions),
        **dict.fromkeys(("encoder.frontend.norm", "encoder.final_norm"), "encoder.layer_norm"),
    }
    for index in range(len(config.conv_dim)):
        conv = {f"convs.{index}": conv_windows("conv"), f"conv_norms.{index}": "layer_norm"}
        rules |= within("encoder.frontend", f"feature_extractor.conv_layers.{index}", conv)
    return speech_encoder(checkpoint, stack, rules)
