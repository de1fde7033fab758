"""Turns the values of options into plain Python ones, or says what they should have been."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jquant.errors import InputError


@dataclasses.dataclass(frozen=True)
class Parser:
    expected: str
    convert: Callable[[Any], Any]
    is_valid: Callable[[Any], bool] = lambda _: True

    def __call__(self, name: str, value: Any) -> Any:
        try:
            if self.is_valid(converted := self.convert(value)):
                return converted
        except (TypeError, ValueError):
            pass
        raise InputError(f"{name} must be {self.expected}, not {value!r}.")


def whole(least: int, most: int = 2**31 - 1) -> Parser:
    return Parser(f"a whole number from {least} to {most}", operator.index, lambda value: least <= value <= most)


def one_of(*choices: Any) -> Parser:
    return Parser(" or ".join(map(repr, choices)), lambda value: choices[choices.index(value)])


def dtype(*names: str) -> Parser:
    return Parser(" or ".join(names), lambda value: jnp.dtype(value).name, names.__contains__)


def _real(expected: str, is_valid: Callable[[float], bool]) -> Parser:
    # Adding refuses text, which `float` alone would parse.
    return Parser(expected, lambda value: float(value + 0), lambda value: math.isfinite(value) and is_valid(value))


def _tokens(values: Any) -> tuple[int, ...]:
    return tuple(whole(0)("A token", value) for value in values)


def _strings(values: Any) -> tuple[str, ...]:
    # Encoding refuses what is not text, and halves of surrogate pairs.
    return tuple(str.encode(value).decode() for value in ([values] if isinstance(values, str) else values))


FINITE = _real("a finite number", lambda _: True)
NOT_NEGATIVE = _real("0 or more", lambda value: value >= 0)
POSITIVE = _real("more than 0", lambda value: value > 0)
SHARE = _real("from 0 to 1", lambda value: 0 <= value <= 1)
TOKENS = Parser("a token id or a list of them", lambda value: _tokens(np.atleast_1d(value)))
STRINGS = Parser("a non-empty string or a list of them", _strings, all)
WORDS = Parser("a list of non-empty lists of token ids", lambda words: tuple(map(_tokens, words)), all)
