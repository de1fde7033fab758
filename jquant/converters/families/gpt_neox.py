"""GPT-NeoX, the architecture of Pythia."""

from jquant import specs
from jquant.converters.decoder import decoder, tasks
from jquant.converters.families import bloom, llama
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.settings import feed_forward, first_present


@register("gpt_neox", tasks("GPTNeoX"), prefixes=("gpt_neox.",))
def gpt_neox(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    norm, own = specs.LayerNorm(epsilon=config.layer_norm_eps), llama.attention(config)
    body = feed_forward(config.intermediate_size, config.hidden_act)
    if config.use_parallel_residual:
        block = specs.parallel(norm, share_norm=False, attention=own, feed_forward=body)
    else:
        block = specs.pre_norm(norm, attention=own, feed_forward=body)
    return decoder(
        checkpoint,
        width=config.hidden_size,
        blocks=[block] * config.num_hidden_layers,
        final_norm=norm,
        table="embed_in",
        layers="layers",
        output=first_present(checkpoint.tensors, ("embed_out", "lm_head")),
        block_rules=bloom.block_rules(own, "attention"),
        rules={"decoder.final_norm": "final_layer_norm"},
        ignored=("layers.*.attention.bias",),
    )
