"""Groups items of like length into batches of few shapes, since each new shape compiles a program."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jquant.generation.buckets import is_accelerator, source_length
from jquant_kernels import BackendName


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """The items at `indices`, which are to fill `width` positions each."""

    indices: list[int]
    width: int

    def pad(self, items: Sequence[Any]) -> np.ndarray:
        """This batch's share of all `items`, each `[T, ...]`, with zeros behind them and with filler rows."""
        rows = [np.asarray(items[index]) for index in filled(self.indices)]
        padded = np.zeros((len(rows), self.width, *rows[0].shape[1:]), rows[0].dtype)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        return padded

    def mask(self, items: Sequence[Any]) -> np.ndarray:
        return np.arange(self.width) < np.array([[len(items[index])] for index in filled(self.indices)])


def filled(rows: list[Any]) -> list[Any]:
    """The rows, with the last one repeated until they number a power of two."""
    return rows + rows[-1:] * ((1 << (len(rows) - 1).bit_length()) - len(rows))


def batches(lengths: Sequence[int], batch_size: int, backend: BackendName, *, unit: int = 1) -> Iterator[Batch]:
    """Batches that hold every item once, the longest first. Only the last may need filler rows.

    Args:
        unit: how much of an item's length counts as one token.
    """
    # More tokens than this at once take memory and gain no speed.
    budget = 16384 if is_accelerator(backend) else 2048
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        tokens = source_length(-(-lengths[order[start]] // unit))
        rows = power_of_two_within(min(batch_size, budget // tokens))
        yield Batch(indices=order[start : start + rows], width=tokens * unit)
        start += rows


def power_of_two_within(limit: int) -> int:
    return 1 << (max(int(limit), 1).bit_length() - 1)
