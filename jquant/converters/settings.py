"""Readers of the config values that many families share."""

from collections.abc import Mapping, Sequence
from typing import Any

from jquant import specs
from jquant.checkpoints.source import Source
from jquant.errors import CheckpointError, UnsupportedModelError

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
    """Refuses other values of settings that would change the arithmetic. Absent and null ones pass.

    `config` is an object or a dict. A tuple lists several supported values.
    """
    for name, value in supported.items():
        found = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        choices = value if isinstance(value, tuple) else (value,)
        if found is not None and found not in choices:
            listed = " or ".join(map(repr, choices))
            raise UnsupportedModelError(f"config.json sets {name} to {found!r}, but only {listed} is supported.")


def renamed(config: Mapping[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    """`config` with its old keys under their new names."""
    return {new_names.get(name, name): value for name, value in config.items()}


def attention(width: int, num_heads: int, *, causal: bool, bias: bool = True, **options: Any) -> specs.SelfAttention:
    """Heads that divide `width` among them. `options` are other fields of the spec."""
    if width % num_heads:
        raise CheckpointError(f"config.json gives a width of {width}, which its {num_heads} heads do not divide.")
    plain = specs.SelfAttention(
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=width // num_heads,
        causal=causal,
        qkv_bias=bias,
        output_bias=bias,
    )
    return plain.replace(**options)


def feed_forward(hidden: int, activation_name: str, *, bias: bool = True, gated: bool = False) -> specs.FeedForward:
    return specs.FeedForward(hidden=hidden, activation=activation(activation_name), gated=gated, bias=bias)


def first_present(tensors: Source, names: Sequence[str]) -> str:
    """The first name that the checkpoint has: tied layers are saved under any one of theirs."""
    return next((name for name in names if name in tensors), names[0])
