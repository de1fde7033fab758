"""GPT-J and CodeGen, which rotate neighbouring features."""

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.positions import rotary
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rule, fuse, regroup, split_rotary_pairs
from jquant.converters.settings import attention, feed_forward, require


def _convert(checkpoint: Checkpoint, qkv: Rule) -> Conversion:
    config = checkpoint.config
    require(config, scale_attn_weights=True, rotary=True)
    width, heads = config.n_embd, config.n_head
    rotary_dim = config.rotary_dim or width // heads
    norm = specs.LayerNorm(epsilon=config.layer_norm_epsilon)
    position = rotary({"rope_theta": 10000}, rotary_dim, config.n_positions)
    own = attention(width, heads, causal=True, bias=False, position=position)
    body = feed_forward(config.n_inner or 4 * width, config.activation_function)
    return decoder(
        checkpoint,
        width=width,
        frontend=specs.Tokens(types_are_tokens=True),
        blocks=[specs.parallel(norm, share_norm=True, attention=own, feed_forward=body)] * config.n_layer,
        final_norm=norm,
        head=specs.LanguageHead(tied=False, bias=True),
        table="wte",
        layers="h",
        block_rules={
            "attention_norm": "ln_1",
            "attention.qkv": split_rotary_pairs(
                qkv, heads=3 * heads, rotated_heads=2 * heads, head_dim=own.head_dim, rotary_dim=rotary_dim
            ),
            "attention.output": "attn.out_proj",
            "feed_forward.up": "mlp.fc_in",
            "feed_forward.down": "mlp.fc_out",
        },
        rules={"decoder.final_norm": "ln_f"},
        ignored=("h.*.attn.bias", "h.*.attn.causal_mask"),
    )


@register("gptj", tasks("GPTJ"), prefixes=("transformer.",))
def gptj(checkpoint: Checkpoint) -> Conversion:
    return _convert(checkpoint, fuse("attn.q_proj", "attn.k_proj", "attn.v_proj"))


@register("codegen", tasks("CodeGen"), prefixes=("transformer.",))
def codegen(checkpoint: Checkpoint) -> Conversion:
    # Each training shard holds queries, values, then keys. The small CodeGen2 models, which state `head_dim`, had 8.
    shards = 8 if checkpoint.written.get("head_dim") in (128, 256) else 4
    return _convert(checkpoint, regroup("attn.qkv_proj", shards, [checkpoint.config.n_embd // shards] * 3, (0, 2, 1)))
