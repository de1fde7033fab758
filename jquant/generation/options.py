"""Merges a caller's generation options with the checkpoint's, under transformers' names."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jquant.cache import REWINDABLE
from jquant.errors import InputError
from jquant.generation import parsing

_DEFAULT_NEW_TOKENS = 20
# Wrong guesses, and two tokens before them, are taken back out of the cache.
_MOST_GUESSES = REWINDABLE - 2
# These choose how transformers computes or wraps its result, and not what it is.
_ACCEPTED = {"bos_token_id", "return_dict_in_generate", "use_cache"}
# Settings of a checkpoint that do not bear on which tokens come out of this function.
_INERT = {
    *("_commit_hash", "_from_model_config", "transformers_version"),
    *("cache_implementation", "compile_config", "disable_compile", "max_cache_len", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind", "num_assistant_tokens_schedule"),
    # Tables and limits that transcription reads.
    *("alignment_heads", "is_multilingual", "lang_to_id", "task_to_id", "max_initial_timestamp_index"),
    *("no_timestamps_token_id", "prev_sot_token_id"),
}
# Settings of a checkpoint for whoever builds the decoder's prefix.
_PREFIX_SETTINGS = {
    *("forced_decoder_ids", "language", "task", "return_timestamps", "condition_on_prev_tokens"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
}
# Options that are not implemented, with the value at which each does nothing.
_NEUTRAL = {
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "typical_p"), 1),
    **dict.fromkeys(("low_memory", "remove_invalid_values", "return_timestamps", "token_healing"), False),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_logits", "output_scores"), False),
    "penalty_alpha": 0,
}


def _option(default: Any, parser: parsing.Parser) -> Any:
    return dataclasses.field(default=default, metadata={"parser": parser})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_new_tokens: int | None = _option(None, parsing.whole(0))
    max_length: int | None = _option(None, parsing.whole(0))
    min_new_tokens: int | None = _option(None, parsing.whole(0))
    min_length: int = _option(0, parsing.whole(0))
    do_sample: bool = _option(False, parsing.one_of(False, True))
    temperature: float = _option(1.0, parsing.NOT_NEGATIVE)
    top_k: int = _option(50, parsing.whole(0))
    top_p: float = _option(1.0, parsing.SHARE)
    min_p: float = _option(0.0, parsing.SHARE)
    num_beams: int = _option(1, parsing.whole(1))
    length_penalty: float = _option(1.0, parsing.FINITE)
    early_stopping: bool | Literal["never"] = _option(False, parsing.one_of(False, True, "never"))
    num_return_sequences: int = _option(1, parsing.whole(1))
    repetition_penalty: float = _option(1.0, parsing.POSITIVE)
    no_repeat_ngram_size: int = _option(0, parsing.whole(0))
    bad_words_ids: tuple[tuple[int, ...], ...] = _option((), parsing.WORDS)
    suppress_tokens: tuple[int, ...] = _option((), parsing.TOKENS)
    begin_suppress_tokens: tuple[int, ...] = _option((), parsing.TOKENS)
    forced_bos_token_id: int | None = _option(None, parsing.whole(0))
    forced_eos_token_id: tuple[int, ...] = _option((), parsing.TOKENS)
    renormalize_logits: bool = _option(False, parsing.one_of(False, True))
    eos_token_id: tuple[int, ...] = _option((), parsing.TOKENS)
    stop_strings: tuple[str, ...] = _option((), parsing.STRINGS)
    pad_token_id: int | None = _option(None, parsing.whole(-(2**31)))
    decoder_start_token_id: int | None = _option(None, parsing.whole(0))
    prompt_lookup_num_tokens: int = _option(0, parsing.whole(0, _MOST_GUESSES))
    max_matching_ngram_size: int = _option(8, parsing.whole(1, 64))
    num_assistant_tokens: int = _option(4, parsing.whole(1, _MOST_GUESSES))
    cache_dtype: str | None = _option(None, parsing.dtype("int8", "float16", "bfloat16", "float32"))
    output_logprobs: bool = _option(False, parsing.one_of(False, True))

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0

    @property
    def padding(self) -> int:
        """What follows a row's end token."""
        # transformers' beam search takes a padding id of 0 for none.
        pad = self.pad_token_id if self.num_beams == 1 else self.pad_token_id or None
        return next((token for token in (pad, *self.eos_token_id) if token is not None), 0)

    def new_token_range(self, width: int) -> tuple[int, int]:
        """The fewest and the most tokens that follow a prompt of `width` columns."""
        fewest = max(self.min_length - width, 0) if self.min_new_tokens is None else self.min_new_tokens
        if self.max_new_tokens is not None:
            return fewest, self.max_new_tokens
        if self.max_length is None:
            return fewest, max(fewest, _DEFAULT_NEW_TOKENS)
        if self.max_length <= width:
            raise InputError(f"The prompt has {width} tokens and max_length is {self.max_length}; pass max_new_tokens.")
        return fewest, self.max_length - width


_PARSERS: dict[str, parsing.Parser] = {field.name: field.metadata["parser"] for field in dataclasses.fields(Options)}


def resolve_options(
    checkpoint: Mapping[str, Any], given: Mapping[str, Any], *, vocabulary: int, others: Collection[str]
) -> Options:
    """`given` holds no None. `others` names the caller's arguments that are no options."""
    if refused := _unsupported(given):
        cure = " For log-probabilities, pass output_logprobs=True." if "output_scores" in refused else ""
        raise InputError(f"generate has no option {', '.join(refused)}.{cure} It takes {', '.join(_PARSERS)}.")
    # A checkpoint's count is the most that transformers guesses, where ours is how many are always checked.
    merged = {**{name: value for name, value in checkpoint.items() if name != "num_assistant_tokens"}, **given}
    for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
        if total in given and new not in given:
            merged.pop(new, None)
    if "bos_token_id" in merged:
        merged.setdefault("decoder_start_token_id", merged["bos_token_id"])
    ignored = [name for name in _unsupported(merged) if name not in _INERT]
    ignored = [name for name in ignored if not ("decoder_input_ids" in others and name in _PREFIX_SETTINGS)]
    options = Options(
        **{
            name: _PARSERS[name](name if name in given else f"The checkpoint's {name}", value)
            for name, value in merged.items()
            if name in _PARSERS
        }
    )
    if options.stop_strings and "tokenizer" not in others:
        if "stop_strings" in given:
            raise InputError("stop_strings needs the model's tokenizer; also pass `tokenizer`.")
        options, ignored = dataclasses.replace(options, stop_strings=()), [*ignored, "stop_strings (pass `tokenizer`)"]
    _check_combination(options, given)
    _check_speculation(options, given, "assistant_model" in others)
    _check_tokens(options, given, vocabulary)
    if ignored:
        # Attributed to this file, so that Python shows it once and not once for each caller.
        warnings.warn(f"The checkpoint's generation settings {', '.join(ignored)} are not applied.", stacklevel=1)
    return options


def _unsupported(options: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in options.items()
        if name not in _PARSERS and name not in _ACCEPTED and not (np.isscalar(value) and _NEUTRAL.get(name) == value)
    ]


def _check_combination(options: Options, given: Collection[str]) -> None:
    def changed(*names: str) -> str:
        return ", ".join(name for name in names if name in given and getattr(options, name) != getattr(Options, name))

    idle = changed("temperature", "top_k", "top_p", "min_p")
    if idle and not options.do_sample and "do_sample" not in given and options.temperature > 0:
        raise InputError(f"{idle} would have no effect without sampling; also pass do_sample=True.")
    if (idle := changed("length_penalty", "early_stopping")) and options.num_beams == 1 and "num_beams" not in given:
        raise InputError(f"{idle} would have no effect without beam search; also pass num_beams.")
    if options.num_return_sequences > options.num_beams and (options.num_beams > 1 or not options.samples):
        raise InputError(
            f"num_return_sequences is {options.num_return_sequences}, but there are only {options.num_beams} beams; "
            "raise num_beams, or pass do_sample=True without beams."
        )


def _check_speculation(options: Options, given: Collection[str], has_assistant: bool) -> None:
    looks_up = options.prompt_lookup_num_tokens > 0 and "prompt_lookup_num_tokens" in given
    if looks_up and has_assistant:
        raise InputError("Pass prompt_lookup_num_tokens or assistant_model, not both.")
    if (looks_up or has_assistant) and options.num_beams > 1:
        raise InputError("Beam search cannot use prompt lookup or an assistant_model; pass num_beams=1.")
    if "num_assistant_tokens" in given and not has_assistant:
        raise InputError("num_assistant_tokens would have no effect; also pass assistant_model.")
    if "max_matching_ngram_size" in given and not options.prompt_lookup_num_tokens:
        raise InputError("max_matching_ngram_size would have no effect; also pass prompt_lookup_num_tokens.")


def _check_tokens(options: Options, given: Collection[str], vocabulary: int) -> None:
    # A checkpoint may name tokens that its model lacks, as long as they only have to be recognized.
    recognized = ("eos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids")
    for name in ("forced_bos_token_id", "forced_eos_token_id", *(name for name in recognized if name in given)):
        tokens = jax.tree.leaves(getattr(options, name))
        if outside := [token for token in tokens if token >= vocabulary]:
            raise InputError(f"{name} holds {outside[0]}, which is outside the vocabulary (0 to {vocabulary - 1}).")
