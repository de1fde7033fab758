"""Merges a caller's generation options with the checkpoint's, under transformers' names."""

import dataclasses
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from jquant.errors import InputError

_DEFAULT_NEW_TOKENS = 20
# Settings of a checkpoint that do not bear on which tokens come out.
_INERT = {
    "_from_model_config",
    "bos_token_id",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
}
# Options that are not implemented, with the value at which each does nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "max_length", "min_new_tokens", "min_length", "top_k"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and 0 <= int(value) < 2**31):
                raise InputError(f"{name} must be a whole number from 0 to 2**31 - 1, not {value!r}.")
        if not (isinstance(self.temperature, numbers.Real) and 0 <= self.temperature < math.inf):
            raise InputError(f"temperature must be 0 or more, not {self.temperature!r}.")
        if not (isinstance(self.top_p, numbers.Real) and 0 <= self.top_p <= 1):
            raise InputError(f"top_p must be from 0 to 1, not {self.top_p!r}.")

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def padding(self) -> int:
        return next((token for token in (self.pad_token_id, *self.eos_token_id) if token is not None), 0)

    def new_token_range(self, prompt_length: int) -> tuple[int, int]:
        """The fewest and the most tokens that follow a prompt."""
        fewest = max(self.min_length - prompt_length, 0) if self.min_new_tokens is None else self.min_new_tokens
        if self.max_new_tokens is not None:
            return fewest, self.max_new_tokens
        if self.max_length is None:
            return fewest, max(fewest, _DEFAULT_NEW_TOKENS)
        if self.max_length <= prompt_length:
            raise InputError(
                f"The prompt has {prompt_length} tokens and max_length is {self.max_length}; pass max_new_tokens."
            )
        return fewest, self.max_length - prompt_length


def resolve_options(checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    given = {name: value for name, value in given.items() if value is not None}

    def unsupported(options: Mapping[str, Any]) -> list[str]:
        return [name for name, value in options.items() if name not in known and _NEUTRAL.get(name) != value]

    if refused := unsupported(given):
        raise InputError(f"generate has no option {', '.join(refused)}. It takes {', '.join(known)}, and seed or key.")
    if ignored := [name for name in unsupported(checkpoint) if name not in _INERT and name not in given]:
        warnings.warn(f"The checkpoint's generation settings {', '.join(ignored)} are not applied.", stacklevel=2)
    merged = {name: value for name, value in {**checkpoint, **given}.items() if name in known}
    if "max_length" in given and "max_new_tokens" not in given:
        merged.pop("max_new_tokens", None)
    ends = merged.get("eos_token_id", ())
    merged["eos_token_id"] = tuple(map(int, [ends] if isinstance(ends, numbers.Integral) else ends))
    options = Options(**merged)
    idle = [name for name in ("temperature", "top_k", "top_p") if name in given]
    if idle and not options.do_sample and "do_sample" not in given and options.temperature > 0:
        raise InputError(f"{', '.join(idle)} would have no effect on greedy decoding; also pass do_sample=True.")
    return options
