"""Llama, Mistral and Phi-3, and the parts of them that their relatives reuse."""

from collections.abc import Mapping, Sequence
from typing import Any

from jquant import specs
from jquant.converters import settings
from jquant.converters.decoder import decoder, tasks
from jquant.converters.positions import rotary
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rule, fuse
from jquant.converters.settings import require

BLOCK_RULES: dict[str, Rule] = {
    "attention_norm": "input_layernorm",
    "attention.qkv": fuse("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.up": fuse("mlp.gate_proj", "mlp.up_proj"),
    "feed_forward.down": "mlp.down_proj",
}


def norm(config: Any) -> specs.RMSNorm:
    return specs.RMSNorm(epsilon=config.rms_norm_eps)


def attention(config: Any, rope_parameters: Mapping[str, Any] | None = None) -> specs.SelfAttention:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = rope_parameters or config.rope_parameters
    bias = getattr(config, "attention_bias", False)
    return settings.attention(
        head_dim * config.num_attention_heads,
        config.num_attention_heads,
        causal=True,
        bias=bias,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        position=rotary(rope, int(head_dim * rope.get("partial_rotary_factor", 1)), config.max_position_embeddings),
    )


def feed_forward(config: Any) -> specs.FeedForward:
    bias = getattr(config, "mlp_bias", False)
    return settings.feed_forward(config.intermediate_size, config.hidden_act, gated=True, bias=bias)


def windowed(config: Any, attention: specs.SelfAttention) -> list[specs.SelfAttention]:
    """The attention of each layer. A config without `layer_types` has its window, if any, in all of them."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        require({"layer_types": kind}, layer_types=("full_attention", "sliding_attention"))
    return [attention.replace(window=config.sliding_window if kind == "sliding_attention" else None) for kind in kinds]


def sequential(config: Any, attention: specs.SelfAttention) -> list[specs.BlockSpec]:
    body = feed_forward(config)
    return [specs.pre_norm(norm(config), attention=each, feed_forward=body) for each in windowed(config, attention)]


def llama_like(
    checkpoint: Checkpoint, blocks: Sequence[specs.BlockSpec], block_rules: Mapping[str, Rule], **overrides: Any
) -> Conversion:
    """A decoder with Llama's names outside its blocks. `overrides` are arguments of `decoder`."""
    config = checkpoint.config
    defaults: dict[str, Any] = {
        "final_norm": norm(config),
        "table": "embed_tokens",
        "rules": {"decoder.final_norm": "norm"},
    }
    return decoder(
        checkpoint,
        width=config.hidden_size,
        blocks=blocks,
        layers="layers",
        block_rules=block_rules,
        **defaults | overrides,
    )


@register("llama", tasks("Llama"))
def llama(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, rope_interleaved=False)
    block = specs.pre_norm(norm(config), attention=attention(config), feed_forward=feed_forward(config))
    return llama_like(checkpoint, [block] * config.num_hidden_layers, BLOCK_RULES)


@register("mistral", tasks("Mistral"))
def mistral(checkpoint: Checkpoint) -> Conversion:
    return llama_like(checkpoint, sequential(checkpoint.config, attention(checkpoint.config)), BLOCK_RULES)


@register("phi3", tasks("Phi3"))
def phi3(checkpoint: Checkpoint) -> Conversion:
    rules = BLOCK_RULES | {"attention.qkv": "self_attn.qkv_proj", "feed_forward.up": "mlp.gate_up_proj"}
    return llama_like(checkpoint, sequential(checkpoint.config, attention(checkpoint.config)), rules)
