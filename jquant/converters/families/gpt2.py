"""GPT-2, whose `Conv1D` weights are stored input first."""

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import transposed
from jquant.converters.settings import activation, require


@register("gpt2", tasks("GPT2", "LMHeadModel"), prefixes=("transformer.",))
def gpt2(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, add_cross_attention=False)
    width, heads = config.n_embd, config.n_head
    norm = specs.LayerNorm(epsilon=config.layer_norm_epsilon)
    feed_forward = specs.FeedForward(
        hidden=config.n_inner or 4 * width, activation=activation(config.activation_function), gated=False, bias=True
    )

    def block(index: int) -> specs.BlockSpec:
        scale = (width // heads) ** -0.5 if config.scale_attn_weights else 1.0
        attention = specs.SelfAttention(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=width // heads,
            causal=True,
            qkv_bias=True,
            output_bias=True,
            scale=scale / (index + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        )
        return specs.pre_norm(norm, attention=attention, feed_forward=feed_forward)

    return decoder(
        checkpoint,
        width=width,
        frontend=specs.Tokens(positions=specs.LearnedPositions(size=config.n_positions)),
        blocks=[block(index) for index in range(config.n_layer)],
        final_norm=norm,
        table="wte",
        layers="h",
        block_rules={
            "attention_norm": "ln_1",
            "attention.qkv": transposed("attn.c_attn"),
            "attention.output": transposed("attn.c_proj"),
            "feed_forward_norm": "ln_2",
            "feed_forward.up": transposed("mlp.c_fc"),
            "feed_forward.down": transposed("mlp.c_proj"),
        },
        rules={"decoder.frontend.positions": "wpe", "decoder.final_norm": "ln_f"},
        ignored=("h.*.attn.bias",),
    )
