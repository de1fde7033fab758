"""Turns tokens into text as they come, with any tokenizer."""

import re
from collections.abc import Collection, Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_CONTEXT_TOKENS = 16


class TextDecoder:
    """The pieces that `add` and `finish` return add up to what decoding all the tokens at once gives.

    Args:
        prompt: the tokens before the new ones, on which their text can depend.
        hidden: tokens that have no text, besides the tokenizer's special ones.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = (), hidden: Collection[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._hidden = {*hidden, *tokenizer.all_special_ids}
        self._tokens = [token for token in prompt if token not in self._hidden]
        self._given = len(self._decode(self._tokens))

    def add(self, tokens: Sequence[int]) -> str:
        """The new text that later tokens cannot change."""
        self._extend(tokens)
        # A run of byte tokens is decoded as one, so a later byte can still spoil it.
        if not self._tokens or _BYTE_TOKEN.fullmatch(self._tokenizer.convert_ids_to_tokens(self._tokens[-1]) or ""):
            return ""
        text = self._decode(self._tokens)
        settled = text.rstrip("\ufffd")
        new, self._given = settled[self._given :], max(self._given, len(settled))
        if settled == text and len(self._tokens) > 4 * _CONTEXT_TOKENS:
            context = self._decode(self._tokens[-_CONTEXT_TOKENS:])
            # Some tokenizers strip the text, so blank context would lose the next space.
            if context.strip():
                self._tokens, self._given = self._tokens[-_CONTEXT_TOKENS:], len(context)
        return new

    def finish(self, tokens: Sequence[int] = ()) -> str:
        """All the text that is left, with that of the last tokens."""
        self._extend(tokens)
        return self._decode(self._tokens)[self._given :]

    def _extend(self, tokens: Sequence[int]) -> None:
        self._tokens += [token for token in tokens if token not in self._hidden]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
