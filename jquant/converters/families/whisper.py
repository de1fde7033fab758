"""Whisper: a pre-norm BART behind two convolutions."""

from jquant import specs
from jquant.converters.encoder_decoder import encoder_decoder
from jquant.converters.families import bart
from jquant.converters.registry import Checkpoint, Conversion, register
from jquant.converters.rules import conv_windows, fuse, zero_bias
from jquant.converters.settings import require

_BLOCK_RULES = bart.BLOCK_RULES | {
    "attention.qkv": fuse("self_attn.q_proj", zero_bias("self_attn.k_proj"), "self_attn.v_proj"),
    "cross_attention.key_value": fuse(zero_bias("encoder_attn.k_proj"), "encoder_attn.v_proj"),
}


@register("whisper", bart.tasks("Whisper"))
def whisper(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require(config, scale_embedding=False)
    audio = specs.Spectrogram(num_bands=config.num_mel_bins, frames=config.max_source_positions)
    text = specs.Tokens(positions=specs.LearnedPositions(size=config.max_target_positions))
    convs = {f"encoder.frontend.convs.{index}": conv_windows(f"encoder.conv{index + 1}") for index in range(2)}
    return encoder_decoder(
        checkpoint,
        bart.stack(config, "encoder", audio, pre_norm=True),
        bart.stack(config, "decoder", text, pre_norm=True),
        rules=bart.stack_rules(config, _BLOCK_RULES) | convs,
        output="proj_out",
    )
