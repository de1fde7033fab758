"""Bloom, and the names that Falcon and GPT-NeoX share with it."""

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.positions import alibi
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, qkv_by_group
from jquant.converters.settings import attention, feed_forward, require


def block_rules(own: specs.SelfAttention, name: str = "self_attention") -> Rules:
    return {
        "attention_norm": "input_layernorm",
        "attention.qkv": qkv_by_group(f"{name}.query_key_value", own),
        "attention.output": f"{name}.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }


@register("bloom", tasks("Bloom"), prefixes=("transformer.",))
def bloom(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, apply_residual_connection_post_layernorm=False)
    width, norm = config.hidden_size, specs.LayerNorm(epsilon=config.layer_norm_epsilon)
    own = attention(width, config.n_head, causal=True, position=alibi(config.n_head))
    block = specs.pre_norm(norm, attention=own, feed_forward=feed_forward(4 * width, "gelu_new"))
    return decoder(
        checkpoint,
        width=width,
        frontend=specs.Tokens(norm=norm),
        blocks=[block] * config.n_layer,
        final_norm=norm,
        table="word_embeddings",
        layers="h",
        block_rules=block_rules(own),
        rules={"decoder.frontend.norm": "word_embeddings_layernorm", "decoder.final_norm": "ln_f"},
    )
