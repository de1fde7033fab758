"""Stop strings. An automaton reads the bytes of whole tokens, so a string is found however it is split into them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.errors import InputError
from jquant.generation.history import History

# Byte-level vocabularies write the bytes that Latin-1 does not print as the characters from 256 on.
_UNPRINTED = dict(enumerate((*range(33), *range(127, 161), 173), start=256))
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@runtime_checkable
class Tokenizer(Protocol):
    def __hash__(self) -> int: ...

    def __len__(self) -> int: ...

    def get_vocab(self) -> Mapping[str, int]: ...

    def convert_tokens_to_string(self, tokens: list[str]) -> str: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StopStrings:
    """A state is the longest end of the text with which some stop string begins.

    Attributes:
        kinds: `[V + 1]`, the row of the tables for each token. The last is for ids that have no text.
        following: `[C, Q]`, the state after a token, from each state.
        completes: `[C, Q]`, whether a stop string ends within that token.
        reach: the most tokens that a stop string can span.
    """

    kinds: jax.Array
    following: jax.Array
    completes: jax.Array
    reach: int = dataclasses.field(metadata={"static": True})

    def states(self, history: History) -> jax.Array:
        def read(states: jax.Array, kinds: jax.Array) -> tuple[jax.Array, None]:
            return self.following[kinds, states], None

        return lax.scan(read, jnp.zeros(len(history.tokens), jnp.int32), self._kinds(history.last(self.reach)).T)[0]

    def are_completed(self, states: jax.Array, tokens: jax.Array) -> jax.Array:
        return self.completes[self._kinds(tokens), states]

    def _kinds(self, tokens: jax.Array) -> jax.Array:
        return self.kinds[jnp.minimum(tokens, len(self.kinds) - 1)]


def stop_strings(strings: tuple[str, ...], tokenizer: object) -> StopStrings:
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(f"tokenizer must be the model's tokenizer, not a {type(tokenizer).__name__}.")
    return _stop_strings(strings, tokenizer, len(tokenizer))


@functools.lru_cache(maxsize=16)
def _stop_strings(strings: tuple[str, ...], tokenizer: Tokenizer, size: int) -> StopStrings:
    patterns, texts = [string.encode() for string in strings], _token_texts(tokenizer, size)
    following, completes = _byte_automaton(patterns)
    # Bytes that are in no string are all alike, and so are runs of them, which leaves few distinct tokens.
    used = set(b"".join(patterns))
    foreign = re.compile(b"[^%s]+" % re.escape(bytes(used)))
    outlines: dict[bytes, int] = {}
    kinds = [outlines.setdefault(foreign.sub(b"\xff", text), len(outlines)) for text in texts]

    # Sizes are rounded up, so that other strings seldom need another program.
    table = np.zeros((2, _rounded(len(outlines), 256), _rounded(following.shape[1], 16)), np.int32)
    starts = np.arange(following.shape[1])
    for _, group in itertools.groupby(sorted(outlines, key=len), len):
        alike = list(group)
        states, completed = np.tile(starts, (len(alike), 1)), np.zeros((len(alike), len(starts)), bool)
        for column in np.array([list(outline) for outline in alike], np.uint8).T[..., None]:
            states, completed = following[column, states], completed | completes[column, states]
        table[:, [outlines[outline] for outline in alike], : len(starts)] = states, completed
    for string, pattern in zip(strings, patterns, strict=True):
        if not set(pattern) <= set(b"".join(outlines)):
            raise InputError(f"The tokenizer has no tokens that spell the stop string {string!r}.")
    arrays: dict[str, Any] = {"kinds": np.array(kinds, np.int32), "following": table[0], "completes": table[1] > 0}
    return StopStrings(**arrays, reach=_rounded(max(map(len, patterns)), 16))


def _byte_automaton(patterns: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """`[256, Q]` each: the state after a byte, and whether a pattern ends with it."""
    beginnings = sorted({pattern[:length] for pattern in patterns for length in range(len(pattern))})
    states = {beginning: state for state, beginning in enumerate(beginnings)}
    following, completes = np.zeros((256, len(states)), np.int32), np.zeros((256, len(states)), bool)
    for byte, (beginning, state) in itertools.product(set(b"".join(patterns)), states.items()):
        text = beginning + bytes([byte])
        following[byte, state] = next(states[text[cut:]] for cut in range(len(text) + 1) if text[cut:] in states)
        completes[byte, state] = text.endswith(tuple(patterns))
    return following, completes


@functools.lru_cache(maxsize=4)
def _token_texts(tokenizer: Tokenizer, size: int) -> list[bytes]:
    """What each token adds to a text. One more entry, which matches nothing, stands for every other id."""
    vocabulary, decode = tokenizer.get_vocab(), tokenizer.convert_tokens_to_string

    def joins_bytes(*tokens: str) -> bool:
        return all(token in vocabulary for token in tokens) and decode(list(tokens)) == "é"

    is_byte_level, has_fallback = joins_bytes("Ã", "©"), joins_bytes("<0xC3>", "<0xA9>")
    # A decoder strips the space before a text's first word, so each token is read after another.
    first = min(vocabulary, key=lambda token: (not token.isalnum(), token))
    skipped = len(decode([first]))

    def text(token: str) -> bytes:
        if is_byte_level and max(plain := token.translate(_UNPRINTED), default="") <= "\xff":
            return plain.encode("latin-1")
        if has_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return decode([first, token])[skipped:].encode()

    texts = [b"\xff"] * (max(size, max(vocabulary.values()) + 1) + 1)
    for token, index in vocabulary.items():
        texts[index] = text(token)
    return texts


def _rounded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
