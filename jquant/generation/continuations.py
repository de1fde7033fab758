"""Checks the prompts and continuations that are to be scored, and finds what they share."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jquant import specs
from jquant.errors import InputError
from jquant.generation.contexts import Contexts
from jquant.generation.stepping import language_decoder
from jquant.models import Transformer
from jquant.models.validation import ArrayLike, check_length, text_inputs

# Token ids, or one prompt's inputs by name, without a batch axis.
type Prompt = ArrayLike | Mapping[str, ArrayLike]
type Tokens = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Group:
    """The continuations of one prompt.

    Attributes:
        source: the encoder's ids or features, if there is an encoder.
        shared: the decoder's prompt without its last token, whose state is needed.
        extent: the length of one of the sequences, all of which rotate their keys alike.
        readers: for each run of tokens that the decoder reads after that, the continuations that it scores. The choices
            of a question often differ only in their last token, which is never read.
    """

    source: np.ndarray | None
    shared: Tokens
    extent: int
    readers: dict[Tokens, list[int]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    @functools.cached_property
    def length(self) -> int:
        return len(self.shared) + max(map(len, self.readers))

    @property
    def slots(self) -> int:
        return max(self.length, 0 if self.source is None else self.source.shape[-1])


def checked_tokens(model: Transformer, ids: Any, name: str, stack: specs.StackSpec | None = None) -> Tokens:
    """Checked ids, by default for the decoder."""
    if not (ids.ndim == 1 if isinstance(ids, np.ndarray | jax.Array) else isinstance(ids, list | tuple | range)):
        raise InputError(f"{name} must be a list of token ids, not {ids!r:.60}. Pass a list of such lists.")
    if not len(ids):
        return ()
    try:
        checked: Any = text_inputs(stack or language_decoder(model, name), model.spec.vocabulary, ids=[ids])
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return tuple(checked.ids[0].tolist())


def _source_and_prefix(model: Transformer, prompt: Prompt, name: str) -> tuple[np.ndarray | None, Tokens]:
    encoder, inputs = model.spec.encoder, prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
    is_text = encoder is None or isinstance(encoder.frontend, specs.Tokens)
    needed, optional = "input_ids" if is_text else "input_features", {"decoder_input_ids"} if encoder else set()
    if inputs.keys() - optional != {needed}:
        takes = " and perhaps ".join([needed, *optional])
        raise InputError(f"{name} has {', '.join(inputs) or 'nothing'}, but this model takes {takes}.")
    source: Any
    if not is_text:
        source = model.check_inputs(input_features=np.asarray(inputs[needed])[None]).values
        source = source[0]
    elif not (source := checked_tokens(model, inputs[needed], name, encoder)):
        raise InputError(f"{name} is empty; give it at least one token, such as the one that begins a text.")
    if encoder is None:
        return None, source
    start = model.origin.generation_config.get("decoder_start_token_id", model.spec.decoder_start_id)
    prefix = checked_tokens(model, inputs.get("decoder_input_ids", [] if start is None else [start]), name)
    if not prefix:
        raise InputError(f"{name} needs decoder_input_ids of at least one token, or the checkpoint a start token.")
    return np.asarray(source), prefix


def grouped(model: Transformer, prompts: Iterable[Prompt], targets: Sequence[Tokens]) -> Iterable[Group]:
    decoder = language_decoder(model, "Scoring")
    checked = [_source_and_prefix(model, prompt, f"Prompt {index}") for index, prompt in enumerate(prompts)]
    if len(checked) not in (1, len(targets)):
        raise InputError(f"There are {len(checked)} prompts for {len(targets)} continuations; pass one each, or one.")
    contexts = Contexts.of(model.spec)
    by_prompt: dict[Any, list[Group]] = collections.defaultdict(list)
    for index, (target, (source, prefix)) in enumerate(zip(targets, itertools.cycle(checked))):
        if not target:
            continue
        length = len(prefix) + len(target) - 1
        check_length(decoder, length, f"Continuation {index} with its prompt")
        groups = by_prompt[None if source is None else source.tobytes(), prefix[:-1]]
        group = next((group for group in groups if contexts.share_keys(group.extent, length)), None)
        if group is None:
            groups.append(group := Group(source=source, shared=prefix[:-1], extent=length))
        group.readers[prefix[-1], *target[:-1]].append(index)
    return itertools.chain.from_iterable(by_prompt.values())
