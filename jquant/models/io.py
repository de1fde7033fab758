"""What goes into a stack and what comes out of a model."""

import dataclasses

import jax

from jquant.cache import Cache

# All cross-attention heads, none, or these (layer, head) pairs.
type HeadChoice = bool | tuple[tuple[int, int], ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StackInputs:
    """Attributes:
    ids: `[B, T]` tokens, for a stack of text.
    values: their embeddings, or the samples or features of a stack of speech.
    mask: `[B, T]` booleans, false for padding.
    lengths: `[B]`, the length of each whole sequence, if more of it follows in later calls.
    spans: `[B, T, 2]`, the first slot and the end of each token's text, if an encoder's rows hold several each.
        An empty one marks padding.
    shift_behind: if set, the stack sees this token and then all of `ids` but the last.
    """

    ids: jax.Array | None = None
    values: jax.Array | None = None
    mask: jax.Array | None = None
    position_ids: jax.Array | None = None
    token_type_ids: jax.Array | None = None
    lengths: jax.Array | None = None
    spans: jax.Array | None = None
    shift_behind: int | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Output:
    """A model's results, under transformers' names. What the model does not compute is None.

    Attributes:
        attention_mask: `[B, T]`, which positions of `last_hidden_state` are not padding.
        cross_attentions: weights `[B, H, T, S]` for each layer, or `[B, T, S]` for each head that was asked for.
        past_key_values: the cache for the next call, if this one was given a cache.
    """

    logits: jax.Array | None = None
    last_hidden_state: jax.Array
    attention_mask: jax.Array
    pooler_output: jax.Array | None = None
    start_logits: jax.Array | None = None
    end_logits: jax.Array | None = None
    hidden_states: tuple[jax.Array, ...] | None = None
    decoder_hidden_states: tuple[jax.Array, ...] | None = None
    encoder_hidden_states: tuple[jax.Array, ...] | None = None
    encoder_last_hidden_state: jax.Array | None = None
    cross_attentions: tuple[jax.Array, ...] | None = None
    past_key_values: Cache | None = None
