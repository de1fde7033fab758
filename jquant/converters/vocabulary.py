"""The embedding table and the language head, which may be one matrix under several names."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jquant import specs
from jquant.converters.registry import Checkpoint
from jquant.converters.rules import Rules, map_weight, with_bias
from jquant.converters.settings import first_present


@dataclasses.dataclass(frozen=True)
class SharedTable:
    """Attributes:
    name: the checkpoint's name for the table.
    head: None unless the checkpoint's task is "language".
    ignored: the other copies.
    """

    name: str
    head: specs.LanguageHead | None
    rules: Rules
    ignored: tuple[str, ...]


def shared_table(
    checkpoint: Checkpoint, tables: Sequence[str], output: str, head: specs.LanguageHead, *, biases: Sequence[str] = ()
) -> SharedTable:
    """The first of `tables` that the file has, and a head that is tied to it or has the matrix `output`.

    Where the file holds both matrices, they decide the tie and not the config. The head's bias, if it has one, is the
    first of `biases` that the file has.
    """
    tensors = checkpoint.tensors
    claimed = bool(
        checkpoint.written.get("tie_word_embeddings", getattr(checkpoint.config, "tie_word_embeddings", False))
    )
    has_output = tensors.has_weight(output)
    table = first_present(tensors, (*tables, output) if claimed and has_output else tables)
    rules: Rules = {"embedding": with_bias(table, None) if table == output else table}
    copies = tuple(f"{name}.weight" for name in tables)
    if checkpoint.task != "language":
        return SharedTable(table, None, rules, (*copies, f"{output}.*", *biases))
    tied = table == output or (table in tensors and tensors.same_weights(table, output)) if has_output else claimed
    rules["head.output"] = output
    if head.bias:
        rules["head.offsets"] = map_weight(first_present(tensors, biases), np.ravel)
        rules["head.output"] = with_bias(output, rules["head.offsets"])
        copies = (*copies, *biases)
    return SharedTable(table, head.replace(tied=tied), rules, (*copies, f"{output}.weight") if tied else copies)
