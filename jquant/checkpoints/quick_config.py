"""Answers for a transformers config object from a record of it, without importing transformers."""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any


def record_of(config: Any) -> str:
    """The names of all attributes, and the values of those that are plain data, as a Python literal."""
    stored, values = [*vars(config), *config.attribute_map], {}
    for name in stored:
        with contextlib.suppress(AttributeError, SyntaxError, ValueError):
            if ast.literal_eval(repr(value := getattr(config, name))) == value:
                values[name] = value
    return repr(([*dir(config), *stored], values))


class QuickConfig:
    """Methods, properties and nested configs come from the real config, which is made when one is asked for."""

    def __init__(self, record: str, make_real: Callable[[], Any]) -> None:
        names, values = ast.literal_eval(record)
        vars(self).update(values, _names=names, _real=functools.cache(make_real))

    def __getattr__(self, name: str) -> Any:
        if name not in self._names:
            raise AttributeError(f"The config has no attribute {name!r}")
        return getattr(self._real(), name)
