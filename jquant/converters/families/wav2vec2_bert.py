"""Wav2Vec2-BERT: conformer blocks, and an adapter that shortens their output."""

from typing import Any

from jquant import specs
from jquant.converters.families.wav2vec2 import feed_forward_rules, speech_encoder
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, conv_windows, each_block, fuse, within
from jquant.converters.settings import activation, attention, feed_forward, require

_ATTENTION: Rules = {
    "attention_norm": "self_attn_layer_norm",
    "attention.qkv": fuse("self_attn.linear_q", "self_attn.linear_k", "self_attn.linear_v"),
    "attention.position.table": "self_attn.distance_embedding",
    "attention.output": "self_attn.linear_out",
}
_BLOCK_RULES = _ATTENTION | {
    "first_feed_forward_norm": "ffn1_layer_norm",
    **feed_forward_rules("first_feed_forward", "ffn1"),
    "convolution_norm": "conv_module.layer_norm",
    "convolution.up": conv_windows("conv_module.pointwise_conv1"),
    "convolution.depthwise": "conv_module.depthwise_conv",
    "convolution.norm": "conv_module.depthwise_layer_norm",
    "convolution.down": conv_windows("conv_module.pointwise_conv2"),
    "feed_forward_norm": "ffn2_layer_norm",
    **feed_forward_rules("feed_forward", "ffn2"),
    "feed_forward_post_norm": "final_layer_norm",
}
_ADAPTER_RULES = _ATTENTION | {
    "residual_norm": "residual_layer_norm",
    "residual_conv": conv_windows("residual_conv"),
    "attention_conv": conv_windows("self_attn_conv"),
    "feed_forward_norm": "ffn_layer_norm",
    **feed_forward_rules("feed_forward", "ffn"),
}


def _half_step(name: str, body: specs.FeedForward, norm: specs.Norm | None = None) -> specs.Stage:
    return specs.Stage(branches=(specs.Branch(name=name, body=body, scale=0.5),), norm=norm)


def _block(config: Any, norm: specs.Norm) -> specs.BlockSpec:
    require(config, position_embeddings_type="relative_key")
    own = attention(config.hidden_size, config.num_attention_heads, causal=False)
    if config.position_embeddings_type is not None:
        behind, ahead = config.left_max_position_embeddings, config.right_max_position_embeddings
        own = own.replace(position=specs.RelativeKeys(head_dim=own.head_dim, behind=behind, ahead=ahead))
    convolution = specs.GatedConvolution(
        kernel_size=config.conv_depthwise_kernel_size, activation=activation(config.hidden_act), norm=norm
    )
    body = feed_forward(config.intermediate_size, config.hidden_act)
    middle = specs.pre_norm(norm, attention=own, convolution=convolution).stages
    last = _half_step("feed_forward", body, norm).replace(post_norm=norm)
    return specs.BlockSpec(stages=(_half_step("first_feed_forward", body, norm), *middle, last))


def _adapter(config: Any, norm: specs.Norm) -> specs.Downsampler:
    entry = specs.BlockSpec(stages=(_half_step("feed_forward", feed_forward(config.intermediate_size, "relu")),))
    return specs.Downsampler(
        entry=entry if config.use_intermediate_ffn_before_adapter else None,
        width=config.output_hidden_size,
        num_blocks=config.num_adapter_layers,
        size=config.adapter_kernel_size,
        stride=config.adapter_stride,
        norm=norm,
        attention=attention(config.output_hidden_size, config.num_attention_heads, causal=False),
        feed_forward=feed_forward(config.intermediate_size, config.adapter_act),
    )


@register("wav2vec2-bert", {"Wav2Vec2BertModel": "bare", "Wav2Vec2BertForCTC": "ctc"}, prefixes=("wav2vec2_bert.",))
def wav2vec2_bert(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    norm = specs.LayerNorm(epsilon=config.layer_norm_eps)
    stack = specs.StackSpec(
        width=config.hidden_size,
        frontend=specs.Features(width=config.feature_projection_input_dim, norm=norm),
        blocks=(_block(config, norm),) * config.num_hidden_layers,
        downsampler=_adapter(config, norm) if config.add_adapter else None,
    )
    rules = {
        "encoder.frontend.norm": "feature_projection.layer_norm",
        **each_block("encoder", "encoder.layers", config.num_hidden_layers, _BLOCK_RULES),
        **feed_forward_rules("encoder.downsampler.entry.feed_forward", "intermediate_ffn"),
        **within("encoder.downsampler", "adapter", {"projection": "proj", "projection_norm": "proj_layer_norm"}),
        **each_block("encoder.downsampler", "adapter.layers", config.num_adapter_layers, _ADAPTER_RULES),
    }
    return speech_encoder(checkpoint, stack, rules)
