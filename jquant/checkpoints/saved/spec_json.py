"""Specs as JSON objects that name their type."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal

import numpy as np

from jquant import specs
from jquant.checkpoints.limits import check_spec
from jquant.errors import CheckpointError


def to_json(value: Any) -> Any:
    """Defaults are written too, so that a later change of one cannot change a saved model."""
    if isinstance(value, specs.Spec):
        return {"type": type(value).__name__} | {name: to_json(getattr(value, name)) for name in vars(value)}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def from_json(content: Any) -> specs.ModelSpec:
    """The spec, with its types and limits checked. Only types that its fields allow can be named."""
    spec = _read(content, specs.ModelSpec, "spec")
    check_spec(spec)
    return spec


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _read(value: Any, hint: Any, place: str) -> Any:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    for choice in typing.get_args(hint) if is_union else (hint,):
        origin = typing.get_origin(choice)
        if origin is Literal and value in typing.get_args(choice):
            return value
        if origin is tuple and isinstance(value, list):
            item_hint = typing.get_args(choice)[0]
            return tuple(_read(item, item_hint, f"{place}.{index}") for index, item in enumerate(value))
        if origin is None and issubclass(choice, specs.Spec):
            if isinstance(value, dict) and value.get("type") == choice.__name__:
                return _read_spec(value, choice, place)
        elif type(value) is choice:
            return value
        elif choice is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        # Configs spell flags in several ways.
        elif choice is bool and not is_union and value in (None, 0, 1):
            return bool(value)
    shown = value.get("type", value) if isinstance(value, dict) else value
    raise CheckpointError(f"The config gives {shown!r:.80} for {place}: it is damaged, or needs a newer jquant.")


def _read_spec(content: dict[str, Any], kind: type, place: str) -> specs.Spec:
    fields = _fields(kind)
    if unknown := sorted(content.keys() - fields.keys() - {"type"}):
        raise CheckpointError(
            f"{place} has the unknown field {unknown[0]!r:.80}: it is damaged, or needs a newer jquant."
        )
    values = {name: _read(content[name], hint, f"{place}.{name}") for name, hint in fields.items() if name in content}
    try:
        return kind(**values)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(f"{place} is incomplete or contradicts itself, so it is damaged: {error}") from error
