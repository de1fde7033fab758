"""Readers of the config values that many families share."""

from collections.abc import Sequence
from typing import Any

from jquant import specs
from jquant.checkpoints.source import Source
from jquant.errors import UnsupportedModelError

_ACTIVATIONS: dict[str, specs.Activation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "linear": "identity",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}


def activation(name: str) -> specs.Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedModelError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def require(config: Any, **supported: object) -> None:
    """Refuses other values of settings that would change the arithmetic. Absent and null ones pass."""
    for name, value in supported.items():
        found = getattr(config, name, None)
        if found is not None and found != value:
            raise UnsupportedModelError(f"config.json sets {name} to {found!r}, but only {value!r} is supported.")


def first_present(tensors: Source, names: Sequence[str]) -> str:
    """The first name that the checkpoint has: tied layers are saved under any one of theirs."""
    return next((name for name in names if name in tensors), names[0])


def is_tied(tensors: Source, table: str, head: str, *, claimed: bool) -> bool:
    """Whether `head` is the embedding `table`. Where the file holds both, they decide and not the config."""
    if head == table or not tensors.has_weight(head):
        return claimed
    return table in tensors and tensors.same_weights(table, head)
