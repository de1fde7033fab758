"""Falcon, also under its first name, RW."""

from typing import Any

import ml_dtypes

from jquant import specs
from jquant.checkpoints.configs import with_defaults
from jquant.converters.decoder import decoder, tasks
from jquant.converters.families import bloom
from jquant.converters.positions import alibi, rotary
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.settings import attention, feed_forward, renamed, require

_OLD_KEYS = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads"}
_OLD_DEFAULTS = {
    "RefinedWebModel": {"multi_query": False, "parallel_attn": False},
    "RefinedWeb": {"new_decoder_architecture": True},
}


def _read_config(config: dict[str, Any]) -> Any:
    defaults = _OLD_DEFAULTS.get(config.get("model_type", "falcon"), {})
    return with_defaults(defaults | renamed(config, _OLD_KEYS) | {"model_type": "falcon"}, "falcon")


def _position(config: Any) -> specs.AttentionPosition:
    if not config.alibi:
        return rotary(config.rope_parameters, config.head_dim, config.max_position_embeddings)
    # Falcon holds its slopes in bfloat16, and scales the bias along with the scores.
    slopes = alibi(config.num_attention_heads).slopes
    return specs.Alibi(slopes=tuple(float(ml_dtypes.bfloat16(slope)) * config.head_dim**-0.5 for slope in slopes))


@register("RefinedWebModel", {"RWForCausalLM": "language"}, prefixes=("transformer.",), read_config=_read_config)
@register("RefinedWeb", {"RWForCausalLM": "language"}, prefixes=("transformer.",), read_config=_read_config)
@register(
    "falcon", tasks("Falcon") | {"RWForCausalLM": "language"}, prefixes=("transformer.",), read_config=_read_config
)
def falcon(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    width, heads, grouped = config.hidden_size, config.num_attention_heads, config.new_decoder_architecture
    require(config, apply_residual_connection_post_layernorm=False)
    require(config, **{"parallel_attn": True} if grouped else {"num_ln_in_parallel_attn": 1})
    norm = specs.LayerNorm(epsilon=config.layer_norm_epsilon)
    kv_heads = config.num_kv_heads if grouped else 1 if config.multi_query else heads
    own = attention(width, heads, causal=True, bias=config.bias, num_kv_heads=kv_heads, position=_position(config))
    body = feed_forward(config.ffn_hidden_size, config.activation, bias=config.bias)
    two_norms = grouped and config.num_ln_in_parallel_attn != 1
    if config.parallel_attn:
        block = specs.parallel(norm, share_norm=not two_norms, attention=own, feed_forward=body)
    else:
        block = specs.pre_norm(norm, attention=own, feed_forward=body)
    norms = {"attention_norm": "ln_attn", "feed_forward_norm": "ln_mlp"} if two_norms else {}
    return decoder(
        checkpoint,
        width=width,
        blocks=[block] * config.num_hidden_layers,
        final_norm=norm,
        table="word_embeddings",
        layers="h",
        block_rules=bloom.block_rules(own) | norms,
        rules={"decoder.final_norm": "ln_f"},
    )
