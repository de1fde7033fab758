"""What every pipeline has: a model, its tokenizer and the other files of its checkpoint."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from jquant.checkpoints.files import Files
from jquant.errors import InputError
from jquant.models import Transformer


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Pipeline:
    """Attributes:
    files: None for a model that came from no folder or repository.
    batch_size: the most items that run together.
    progress: whether to draw a progress bar on stderr; None means if that is a terminal.
    """

    model: Transformer
    tokenizer: Any
    files: Files | None
    task: str
    batch_size: int
    progress: bool | None
    _read: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<{self.task} pipeline of {self.model.origin.source or 'a model in memory'}>"

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.model.origin.config

    def read_json(self, name: str, kind: type = dict) -> Any:
        """A file of the checkpoint, which is empty if it is absent. Each is looked for once."""
        if name not in self._read:
            self._read[name] = (None if self.files is None else self.files.read_json(name, kind)) or kind()
        return self._read[name]

    def progress_bar(self, total: float, unit: str) -> "tqdm[Any]":
        disable = None if self.progress is None else not self.progress
        return tqdm(total=total, unit=f" {unit}", delay=1, leave=False, disable=disable)


def as_items(given: Any, is_item: Callable[[Any], bool], expected: str) -> tuple[list[Any], bool]:
    """The items of one item or of any collection of them, and whether it was just one."""
    if is_item(given):
        return [given], True
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | bytes | dict | set)
    items = list(given) if is_collection else [given]
    for item in items:
        if not is_item(item):
            raise InputError(f"Expected {expected}, or a list of those, but got {item!r:.60}.")
    return items, False


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def check_text(text: Any) -> None:
    """Undecodable bytes in an argument arrive as lone surrogates, which tokenizers cannot take."""
    if not isinstance(text, str):
        raise InputError(f"Expected a text, but got {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text {text!a:.60} is not valid Unicode at character {error.start}.") from error


def check_count(name: str, value: Any, *, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r}.")


def check_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError("The model's output is not finite. If it runs in float16, load it with dtype='bfloat16'.")
    return values
