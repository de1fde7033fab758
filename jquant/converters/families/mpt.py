"""MPT. Its config is read as data: transformers drops or refuses parts of the original ones."""

import types
from typing import Any

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.positions import alibi
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.settings import attention, feed_forward, require

_DEFAULTS = {"expansion_ratio": 4, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}


def _read_config(config: dict[str, Any]) -> Any:
    require(config, no_bias=True, logit_scale=None, final_logit_softcapping=None, block_overrides=None)
    require(config, norm_type=("low_precision_layernorm", "layernorm"))
    require(config.get("ffn_config"), ffn_type=("mptmlp", "te_ln_mlp"), ffn_act_fn=None, ffn_hidden_size=None)
    options = config.get("attn_config") or {}
    require(options, attn_type="multihead_attention", alibi=True, rope=False, prefix_lm=False, qk_ln=False, qk_gn=False)
    require(options, sliding_window_size=-1, attn_logit_softcapping=None)
    return types.SimpleNamespace(**_DEFAULTS | config | {"attn_config": options})


@register("mpt", tasks("Mpt") | tasks("MPT"), prefixes=("transformer.",), read_config=_read_config)
def mpt(checkpoint: Checkpoint) -> Conversion:
    config, options = checkpoint.config, checkpoint.config.attn_config
    norm = specs.LayerNorm(epsilon=getattr(config, "norm_eps", config.layer_norm_epsilon), bias=False)
    own = attention(
        config.d_model,
        config.n_heads,
        causal=True,
        bias=False,
        position=alibi(config.n_heads, steepest_exponent=options.get("alibi_bias_max", 8)),
        scale=options.get("softmax_scale"),
        clip=options.get("clip_qkv") or None,
    )
    body = feed_forward(int(config.expansion_ratio * config.d_model), "gelu", bias=False)
    return decoder(
        checkpoint,
        width=config.d_model,
        blocks=[specs.pre_norm(norm, attention=own, feed_forward=body)] * config.n_layers,
        final_norm=norm,
        table="wte",
        layers="blocks",
        block_rules={
            "attention_norm": "norm_1",
            "attention.qkv": "attn.Wqkv",
            "attention.output": "attn.out_proj",
            "feed_forward_norm": "norm_2",
            "feed_forward.up": "ffn.up_proj",
            "feed_forward.down": "ffn.down_proj",
        },
        rules={"decoder.final_norm": "norm_f"},
    )
