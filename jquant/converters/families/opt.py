"""OPT, whose blocks have BART's names."""

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.families import bart
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import Rules, drop_rows, ones
from jquant.converters.settings import attention, feed_forward


@register("opt", tasks("OPT"), prefixes=("model.", "decoder."))
def opt(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    width, size, affine = config.hidden_size, config.max_position_embeddings, config.layer_norm_elementwise_affine
    norm = specs.LayerNorm(epsilon=1e-5, bias=affine)
    block = (specs.pre_norm if config.do_layer_norm_before else specs.post_norm)(
        norm,
        attention=attention(width, config.num_attention_heads, causal=True, bias=config.enable_bias),
        feed_forward=feed_forward(config.ffn_dim, config.activation_function, bias=config.enable_bias),
    )

    def weighted(rules: Rules) -> Rules:
        return {path: ones(width) if path.endswith("norm") and not affine else rule for path, rule in rules.items()}

    outer: Rules = {
        "decoder.frontend.positions": drop_rows("embed_positions", 2, keep=size),
        "decoder.frontend.projection": "project_in",
        "decoder.final_norm": "final_layer_norm",
        "decoder.projection": "project_out",
    }
    return decoder(
        checkpoint,
        width=width,
        table_width=config.word_embed_proj_dim,
        frontend=specs.Tokens(positions=specs.LearnedPositions(size=size)),
        blocks=[block] * config.num_hidden_layers,
        final_norm=norm if config.do_layer_norm_before and not config._remove_final_layer_norm else None,
        table="embed_tokens",
        layers="layers",
        block_rules=weighted(bart.BLOCK_RULES),
        rules=weighted(outer),
        ignored=("version",),
    )
