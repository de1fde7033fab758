"""How a checkpoint is told what to translate from and into. Its tokenizer and config show which way it takes."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from jquant.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Direction:
    """What a task adds to every text.

    Attributes:
        source_token: replaces the language token that the tokenizer adds.
        options: defaults for `jquant.generate`.
        hidden: tokens that are no part of the result's text.
    """

    prefix: str = ""
    source_token: int | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    hidden: Collection[int] = ()

    def tokenize(self, tokenizer: Any, text: str) -> list[int]:
        ids = tokenizer(self.prefix + text, verbose=False)["input_ids"]
        if self.source_token is not None:
            ids[0 if tokenizer.prefix_tokens else -1] = self.source_token
        return ids


def needs_languages(tokenizer: Any) -> bool:
    return bool(_language_tokens(tokenizer)) or len(_target_tags(tokenizer)) > 1


def preset(settings: Mapping[str, Any]) -> Direction:
    """An entry of a config's `task_specific_params`."""
    options = {name: value for name, value in settings.items() if name != "prefix"}
    return Direction(prefix=settings.get("prefix") or "", options=options)


def translation(
    tokenizer: Any, presets: Mapping[str, Any], generation: Mapping[str, Any], source: str | None, target: str | None
) -> Direction:
    if tokens := _language_tokens(tokenizer):
        return _by_tokens(tokenizer, tokens, generation, source, target)
    if len(tags := _target_tags(tokenizer)) > 1:
        # These models tell the source language from the text.
        return Direction(prefix=f">>{_choose('target', target, tags)}<< ")
    matches = (re.fullmatch(r"translation_(.+)_to_(.+)", name) for name in presets)
    if pairs := {(match[1], match[2]): presets[match[0]] for match in matches if match}:
        source = _choose("source", source, {first for first, _ in pairs})
        return preset(pairs[source, _choose("target", target, {last for first, last in pairs if first == source})])
    for side, given in (("source", source), ("target", target)):
        own = getattr(tokenizer, f"{side}_lang", None)
        if given is not None and given != own:
            raise InputError(
                f"This model has no choice of {side} language{f' (it is {own})' if own else ''}, so leave it out."
            )
    return Direction()


def _by_tokens(
    tokenizer: Any, tokens: Mapping[str, int], generation: Mapping[str, Any], source: str | None, target: str | None
) -> Direction:
    # Where the language token closes a sentence, training moved it to the front in place of a start token.
    leads = not tokenizer.prefix_tokens and not getattr(tokenizer, "legacy_behaviour", False)
    option = "decoder_start_token_id" if leads else "forced_bos_token_id"
    configured = next((code for code, token in tokens.items() if token == generation.get(option)), None)
    return Direction(
        options={option: tokens[_choose("target", target or configured or tokenizer.tgt_lang, tokens)]},
        source_token=tokens[_choose("source", source or tokenizer.init_kwargs.get("src_lang"), tokens)],
        hidden=frozenset(tokens.values()),
    )


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        return {}
    if hasattr(tokenizer, "lang_code_to_id"):
        return dict(tokenizer.lang_code_to_id)
    return {code: token for code, token in tokenizer.get_added_vocab().items() if re.fullmatch(r"\w+_\w+", code)}


def _target_tags(tokenizer: Any) -> list[str]:
    return [tag[2:-2] for tag in getattr(tokenizer, "supported_language_codes", ())]


def _choose(side: str, given: str | None, codes: Collection[str]) -> str:
    """The code that is given, or the only one that it can mean, as `de` does `de_DE`."""
    if given is not None and given in codes:
        return given
    close = [code for code in codes if given is None or code.lower().startswith(f"{given}_".lower())]
    if len(close) == 1:
        return close[0]
    problem = f"Name the {side} language" if given is None else f"This model has no {side} language {given!r}"
    raise InputError(f"{problem}; choose from {', '.join(sorted(close or codes))}.")
