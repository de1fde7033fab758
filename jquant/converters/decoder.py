"""What all decoder-only families have in common."""

from collections.abc import Mapping, Sequence

from jquant import specs
from jquant.converters.registry import Checkpoint, Conversion
from jquant.converters.rules import Rule, each_block
from jquant.converters.settings import require
from jquant.converters.vocabulary import shared_table

_PLAIN_HEAD = specs.LanguageHead(tied=False)


def tasks(stem: str, language_model: str = "ForCausalLM") -> dict[str, str]:
    """The classes of a family whose names start with `stem`."""
    return {stem + language_model: "language", f"{stem}Model": "bare"}


def decoder(
    checkpoint: Checkpoint,
    *,
    width: int,
    blocks: Sequence[specs.BlockSpec],
    final_norm: specs.Norm | None,
    frontend: specs.Tokens | None = None,
    head: specs.LanguageHead = _PLAIN_HEAD,
    table_width: int | None = None,
    table: str,
    layers: str,
    first_layer: int = 0,
    output: str = "lm_head",
    block_rules: Mapping[str, Rule],
    rules: Mapping[str, Rule],
    ignored: tuple[str, ...] = (),
) -> Conversion:
    """A decoder whose embedding `table`, list of `layers` and `output` matrix have those names in the checkpoint."""
    require(checkpoint.config, is_causal=True)
    require(checkpoint.written, is_causal=True)
    shared = shared_table(checkpoint, (table,), output, head, biases=(f"{output}.bias",))
    stack = specs.StackSpec(
        width=width,
        frontend=frontend or specs.Tokens(),
        blocks=tuple(blocks),
        final_norm=final_norm,
        projected_width=None if table_width in (None, width) else table_width,
    )
    vocabulary = specs.Vocabulary(size=checkpoint.config.vocab_size, width=table_width or width)
    return Conversion(
        specs.ModelSpec(vocabulary=vocabulary, decoder=stack, head=shared.head),
        {**shared.rules, **each_block("decoder", layers, len(blocks), block_rules, first=first_layer), **rules},
        ignored=("*.inv_freq", "*.masked_bias", *ignored, *shared.ignored),
    )
