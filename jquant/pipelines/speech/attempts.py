"""Decodes windows of speech, and tries again with more randomness where the result looks wrong."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy

from jquant import programs
from jquant.generation import generate
from jquant.models import Output, Transformer
from jquant.pipelines.batching import filled
from jquant.pipelines.speech.vocabulary import Vocabulary

# Text that compresses better than this is a loop. A sentence said twice, or three bytes a letter, reaches 2.5.
_MOST_COMPRESSION = 4.0
# The thresholds that Whisper was published with. Its limit on compression holds here for text that never ends.
_MOST_ENDLESS_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
_SILENCE_PROBABILITY = 0.6
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attempt:
    """Attributes:
    tokens: those before the end token.
    logprob: the mean over the tokens and the end token.
    loops: whether the text compresses so well that it must be repeating itself.
    """

    tokens: list[int]
    logprob: float
    loops: bool

    @property
    def quality(self) -> tuple[bool, float]:
        return not self.loops, self.logprob


@dataclasses.dataclass(frozen=True, kw_only=True)
class Impression:
    """What the decoder makes of each window before it writes anything. It is only run if it is asked."""

    model: Transformer
    vocabulary: Vocabulary
    encoded: Output

    def language(self, row: int) -> str:
        tokens = self.vocabulary.languages
        return max(tokens, key=lambda code: self._logits[row, tokens[code]])

    def no_speech(self, row: int) -> float:
        return float(scipy.special.softmax(self._logits[row])[self.vocabulary.no_speech])

    @functools.cached_property
    def _logits(self) -> np.ndarray:
        ids = np.full((len(self.encoded.last_hidden_state), 1), self.vocabulary.start)
        return np.asarray(self.model(encoder_outputs=self.encoded, decoder_input_ids=ids).logits)[:, 0]


def select(encoded: Output, rows: list[int]) -> Output:
    """These rows of an encoder's output, and filler rows."""
    rows = filled(rows)
    if rows == list(range(len(encoded.last_hidden_state))):
        return encoded
    return _take(encoded, np.array(rows))


@programs.jit
def _take(encoded: Output, rows: jax.Array | np.ndarray) -> Output:
    return jax.tree.map(lambda array: array[rows], encoded)


def decode_windows(
    model: Transformer,
    vocabulary: Vocabulary,
    encoded: Output,
    prefixes: list[list[int]],
    no_speech: Callable[[int], float],
    temperatures: Sequence[float],
    options: Mapping[str, Any],
) -> list[list[int]]:
    """The best tokens for each window, and none for one without speech. `no_speech` gives the chance of that."""
    best: dict[int, Attempt] = {}
    pending = list(range(len(prefixes)))
    for temperature in temperatures:
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "num_beams": 1} if temperature else {}
        ids = np.array([prefixes[row] for row in filled(pending)])
        settings: dict[str, Any] = {"do_sample": False, "seed": 0, **options, **sampling}
        generated = generate(
            model,
            encoder_outputs=select(encoded, pending),
            decoder_input_ids=ids,
            decoder_start_token_id=int(ids[0, 0]),
            eos_token_id=vocabulary.end,
            output_logprobs=True,
            **settings,
        )
        new = np.asarray(generated.sequences)[:, ids.shape[1] :].tolist()
        for row, tokens, logprobs in zip(pending, new, np.asarray(generated.logprobs), strict=False):
            attempt = _attempt(vocabulary, tokens, logprobs)
            if row not in best and attempt.logprob < _LEAST_LOGPROB and no_speech(row) > _SILENCE_PROBABILITY:
                attempt = Attempt(tokens=[], logprob=0, loops=False)
            best[row] = max(best.get(row, attempt), attempt, key=lambda attempt: attempt.quality)
        pending = [row for row in pending if best[row].loops or best[row].logprob < _LEAST_LOGPROB]
        if not pending:
            break
    return [best[row].tokens for row in range(len(prefixes))]


def _attempt(vocabulary: Vocabulary, tokens: list[int], logprobs: np.ndarray) -> Attempt:
    most = _MOST_COMPRESSION if vocabulary.end in tokens else _MOST_ENDLESS_COMPRESSION
    tokens = tokens[: [*tokens, vocabulary.end].index(vocabulary.end)]
    text = vocabulary.decode([token for token in tokens if token < vocabulary.end]).encode()
    return Attempt(
        tokens=tokens,
        logprob=float(logprobs.sum()) / (len(tokens) + 1),
        loops=len(text) > most * len(zlib.compress(text)),
    )
