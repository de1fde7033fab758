"""T5, mT5 and UMT5."""

import dataclasses
from typing import Any

from jquant import specs
from jquant.converters.encoder_decoder import cross_attention, encoder_decoder
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, each_block, fuse, within
from jquant.converters.settings import feed_forward


def _stack(config: Any, *, causal: bool, share_bias: bool) -> specs.StackSpec:
    norm = specs.RMSNorm(epsilon=config.layer_norm_epsilon)
    buckets = specs.RelativeBuckets(
        num_heads=config.num_heads,
        num_buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bidirectional=not causal,
    )
    attention = specs.SelfAttention(
        num_heads=config.num_heads,
        num_kv_heads=config.num_heads,
        head_dim=config.d_kv,
        causal=causal,
        qkv_bias=False,
        output_bias=False,
        scale=1.0,
        position=None if share_bias else buckets,
    )
    cross = {"cross_attention": cross_attention(attention, config.d_model)} if causal else {}
    body = feed_forward(config.d_ff, config.dense_act_fn, gated=config.is_gated_act, bias=False)
    block = specs.pre_norm(norm, attention=attention, **cross, feed_forward=body.replace(exceeds_float16=True))
    return specs.StackSpec(
        width=config.d_model,
        frontend=specs.Tokens(),
        blocks=(block,) * (config.num_decoder_layers if causal else config.num_layers),
        final_norm=norm,
        shared_position=buckets if share_bias else None,
    )


def _rules(name: str, stack: specs.StackSpec, *, gated: bool) -> Rules:
    own, cross, last = "layer.0.SelfAttention", "layer.1.EncDecAttention", f"layer.{len(stack.blocks[0].stages) - 1}"
    up = f"{last}.DenseReluDense.wi"
    block: Rules = {
        "attention_norm": "layer.0.layer_norm",
        "attention.qkv": fuse(f"{own}.q", f"{own}.k", f"{own}.v"),
        "attention.position.table": f"{own}.relative_attention_bias",
        "attention.output": f"{own}.o",
        "cross_attention_norm": "layer.1.layer_norm",
        "cross_attention.query": f"{cross}.q",
        "cross_attention.key_value": fuse(f"{cross}.k", f"{cross}.v"),
        "cross_attention.output": f"{cross}.o",
        "feed_forward_norm": f"{last}.layer_norm",
        "feed_forward.up": fuse(f"{up}_0", f"{up}_1") if gated else up,
        "feed_forward.down": f"{last}.DenseReluDense.wo",
    }
    outer = {"position.table": f"block.0.{own}.relative_attention_bias", "final_norm": "final_layer_norm"}
    return within(name, name, outer) | each_block(name, f"{name}.block", len(stack.blocks), block)


def _convert(checkpoint: Checkpoint, *, share_bias: bool, scaled: bool) -> Conversion:
    config, gated = checkpoint.config, checkpoint.config.is_gated_act
    encoder, decoder = (_stack(config, causal=causal, share_bias=share_bias) for causal in (False, True))
    whole = encoder_decoder(
        checkpoint,
        encoder,
        decoder,
        rules=_rules("encoder", encoder, gated=gated) | _rules("decoder", decoder, gated=gated),
        input_scale=config.d_model**-0.5 if scaled else 1.0,
        ignored=("*.EncDecAttention.relative_attention_bias.weight",),
    )
    if checkpoint.task != "encoder":
        return whole
    return dataclasses.replace(whole, spec=whole.spec.replace(decoder=None), ignored=(*whole.ignored, "decoder.*"))


def _tasks(stem: str) -> dict[str, str]:
    return {f"{stem}ForConditionalGeneration": "language", f"{stem}Model": "bare", f"{stem}EncoderModel": "encoder"}


@register("t5", _tasks("T5") | {"T5WithLMHeadModel": "language"}, prefixes=("transformer.",))
def t5(checkpoint: Checkpoint) -> Conversion:
    # The scale follows the config's claim of a tie, whichever head the file holds.
    return _convert(checkpoint, share_bias=True, scaled=checkpoint.config.scale_decoder_outputs)


@register("mt5", _tasks("MT5") | {"T5ForConditionalGeneration": "language"}, prefixes=("transformer.",))
def mt5(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, share_bias=True, scaled=False)


@register("umt5", _tasks("UMT5"), prefixes=("transformer.",))
def umt5(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, share_bias=False, scaled=checkpoint.config.scale_decoder_outputs)
