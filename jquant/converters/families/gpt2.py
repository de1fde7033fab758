"""GPT-2, whose `Conv1D` weights are stored input first, and GPTBigCode, whose weights are not."""

from collections.abc import Sequence

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, qkv_by_group, transposed
from jquant.converters.settings import attention, feed_forward, require

_MATRICES: Rules = {
    "attention.qkv": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "feed_forward.up": "mlp.c_fc",
    "feed_forward.down": "mlp.c_proj",
}


def _attention(checkpoint: Checkpoint) -> specs.SelfAttention:
    config = checkpoint.config
    return attention(config.n_embd, config.n_head, causal=True, scale=None if config.scale_attn_weights else 1.0)


def _convert(checkpoint: Checkpoint, attentions: Sequence[specs.SelfAttention], matrices: Rules) -> Conversion:
    config = checkpoint.config
    require(config, add_cross_attention=False)
    norm = specs.LayerNorm(epsilon=config.layer_norm_epsilon)
    body = feed_forward(config.n_inner or 4 * config.n_embd, config.activation_function)
    return decoder(
        checkpoint,
        width=config.n_embd,
        frontend=specs.Tokens(positions=specs.LearnedPositions(size=config.n_positions), types_are_tokens=True),
        blocks=[specs.pre_norm(norm, attention=own, feed_forward=body) for own in attentions],
        final_norm=norm,
        table="wte",
        layers="h",
        block_rules={"attention_norm": "ln_1", "feed_forward_norm": "ln_2", **matrices},
        rules={"decoder.frontend.positions": "wpe", "decoder.final_norm": "ln_f"},
        ignored=("h.*.attn.bias", "bias"),
    )


@register("gpt2", tasks("GPT2", "LMHeadModel"), prefixes=("transformer.",))
def gpt2(checkpoint: Checkpoint) -> Conversion:
    own = _attention(checkpoint)
    attentions = [own] * checkpoint.config.n_layer
    if checkpoint.config.scale_attn_by_inverse_layer_idx:
        scale = own.scale or own.head_dim**-0.5
        attentions = [own.replace(scale=scale / (index + 1)) for index in range(len(attentions))]
    return _convert(checkpoint, attentions, {path: transposed(rule) for path, rule in _MATRICES.items()})


@register("gpt_bigcode", tasks("GPTBigCode"), prefixes=("transformer.",))
def gpt_bigcode(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    own = _attention(checkpoint).replace(num_kv_heads=1 if config.multi_query else config.n_head)
    return _convert(checkpoint, [own] * config.n_layer, _MATRICES | {"attention.qkv": qkv_by_group("attn.c_attn", own)})
