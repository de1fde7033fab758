"""Teacher-forced inputs, and the tokens that should come out."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.models import Transformer

NO_TARGET = -1

type Tokens = Sequence[int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Attributes:
    inputs: the model's arguments, by name.
    compared: `[B, T]`, the positions whose predictions count.
    targets: `[B, T]`, the right prediction at each position, or -1 where there is none.
    """

    inputs: Mapping[str, np.ndarray]
    compared: np.ndarray
    targets: np.ndarray

    def split(self, size: int) -> list["Batch"]:
        """Batches of one shape. Rows that do not count fill the last."""
        count = len(self.targets)
        size = min(size, count)
        return [self._rows(np.arange(start, start + size)) for start in range(0, count, size)]

    def _rows(self, rows: np.ndarray) -> "Batch":
        taken = jax.tree.map(lambda leaf: leaf.take(rows, axis=0, mode="clip"), self)
        is_real = rows[:, None] < len(self.targets)
        return Batch(
            inputs=taken.inputs, compared=taken.compared & is_real, targets=np.where(is_real, taken.targets, NO_TARGET)
        )


def padded(rows: Sequence[Tokens], width: int, fill: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array, padded on the right, and their mask."""
    mask = np.arange(width) < np.array([len(row) for row in rows])[:, None]
    ids = np.full(mask.shape, fill, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, mask


def continuations(windows: np.ndarray) -> Batch:
    """For a decoder: each position of `[B, T]` ids predicts the next, and the last has nothing to predict."""
    targets = np.pad(windows[:, 1:], ((0, 0), (0, 1)), constant_values=NO_TARGET)
    return Batch(inputs={"input_ids": windows}, compared=np.ones(windows.shape, bool), targets=targets)


def blanks(windows: np.ndarray, hidden: np.ndarray, mask_id: int) -> Batch:
    """For a masked language model: the `hidden` positions are masked, and only they count."""
    inputs = {"input_ids": np.where(hidden, mask_id, windows)}
    return Batch(inputs=inputs, compared=hidden, targets=np.where(hidden, windows, NO_TARGET))


def answers(sources: Mapping[str, np.ndarray], prompts: Sequence[Tokens], targets: Sequence[Tokens]) -> Batch:
    """The decoder reads each prompt and then its target, one token behind. `sources` are for the encoder, if any."""
    pairs = list(zip(prompts, targets, strict=True))
    width = max(len(prompt) + len(target) for prompt, target in pairs) - 1
    ids, mask = padded([[*prompt, *target[:-1]] for prompt, target in pairs], width)
    expected, _ = padded([[NO_TARGET] * (len(prompt) - 1) + [*target] for prompt, target in pairs], width, NO_TARGET)
    side = "decoder_" if sources else ""
    inputs = {**sources, f"{side}input_ids": ids, f"{side}attention_mask": mask}
    return Batch(inputs=inputs, compared=expected != NO_TARGET, targets=expected)


def text_sources(rows: Sequence[Tokens]) -> dict[str, np.ndarray]:
    return dict(zip(("input_ids", "attention_mask"), padded(rows, max(map(len, rows))), strict=True))


def decoder_prefix(model: Transformer) -> list[int]:
    """What generation would begin a text decoder's output with."""
    start = model.origin.generation_config.get("decoder_start_token_id", model.spec.decoder_start_id)
    if start is None:
        raise InputError("The checkpoint's generation config names no decoder_start_token_id; add it there.")
    return [start]


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and what after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, plain = encoded["input_ids"], np.flatnonzero(np.equal(encoded["special_tokens_mask"], 0))
    return ids[: plain[0]], ids[plain[-1] + 1 :]


def hears_speech(model: Transformer) -> bool:
    return model.spec.encoder is not None and not isinstance(model.spec.encoder.frontend, specs.Tokens)
