"""What all decoder-only families have in common."""

from collections.abc import Mapping, Sequence

from jquant import specs
from jquant.converters.registry import Checkpoint, Conversion
from jquant.converters.rules import Rule, each_block
from jquant.converters.settings import first_present, is_tied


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
    head: specs.LanguageHead | None = None,
    table_width: int | None = None,
    table: str,
    layers: str,
    output: str = "lm_head",
    block_rules: Mapping[str, Rule],
    rules: Mapping[str, Rule],
    ignored: tuple[str, ...] = (),
) -> Conversion:
    """A decoder whose embedding `table`, list of `layers` and `output` matrix have those names in the checkpoint."""
    config, tensors = checkpoint.config, checkpoint.tensors
    claimed = bool(config.tie_word_embeddings)
    table = first_present(tensors, (table, output) if claimed else (table,))
    tied = is_tied(tensors, table, output, claimed=claimed)
    head = (head or specs.LanguageHead(tied=tied)).replace(tied=tied)
    stack = specs.StackSpec(
        width=width, frontend=frontend or specs.Tokens(), blocks=tuple(blocks), final_norm=final_norm
    )
    spec = specs.ModelSpec(
        vocabulary=specs.Vocabulary(size=config.vocab_size, width=table_width or width),
        decoder=stack,
        head=head if checkpoint.task == "language" else None,
    )
    shared = {"embedding": table, "head.output": output, "head.offsets": f"{output}.bias"}
    buffers = ("*.inv_freq", "*.masked_bias")
    return Conversion(
        spec,
        {**shared, **each_block("decoder", layers, len(blocks), block_rules), **rules},
        ignored=(*buffers, *ignored, *([f"{output}.weight"] if tied else [])),
    )
