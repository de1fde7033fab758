"""What all encoder-decoder families have in common."""

from collections.abc import Mapping

from jquant import specs
from jquant.converters.registry import Checkpoint, Conversion
from jquant.converters.rules import Rule
from jquant.converters.settings import first_present, require
from jquant.converters.vocabulary import shared_table


def cross_attention(attention: specs.SelfAttention, width: int) -> specs.CrossAttention:
    """With the heads of the decoder's self-attention."""
    return specs.CrossAttention(
        num_heads=attention.num_heads,
        head_dim=attention.head_dim,
        memory_width=width,
        bias=attention.output_bias,
        scale=attention.scale,
    )


def encoder_decoder(
    checkpoint: Checkpoint,
    encoder: specs.StackSpec,
    decoder: specs.StackSpec,
    *,
    rules: Mapping[str, Rule],
    output: str = "lm_head",
    input_scale: float = 1.0,
    target_vocab_size: int | None = None,
    ignored: tuple[str, ...] = (),
) -> Conversion:
    """Two stacks and a language head. The encoder has a table of its own only if the file holds one that differs."""
    require(checkpoint.config, is_causal=True)
    tensors, size = checkpoint.tensors, checkpoint.config.vocab_size
    source, bias = "encoder.embed_tokens", "final_logits_bias"
    tables = ("decoder.embed_tokens", "shared", source)
    head = specs.LanguageHead(tied=False, bias=bias in tensors, input_scale=input_scale)
    shared = shared_table(checkpoint, tables, output, head, biases=(bias,))
    own = first_present(tensors, (source, "shared", shared.name))
    if own != shared.name and own in tensors and not tensors.same_weights(own, shared.name):
        table = specs.Vocabulary(size=size, width=encoder.width)
        encoder = encoder.replace(frontend=encoder.frontend.replace(vocabulary=table))
    vocabulary = specs.Vocabulary(size=target_vocab_size or size, width=decoder.width)
    return Conversion(
        specs.ModelSpec(vocabulary=vocabulary, encoder=encoder, decoder=decoder, head=shared.head),
        {**shared.rules, "encoder.frontend.embedding": own, **rules},
        ignored=(*ignored, *shared.ignored),
    )
