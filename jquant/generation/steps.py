"""The two compiled programs of generation: filling the cache from a prompt, and the decode loop."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jquant.cache import Cache
from jquant.generation.sampling import sample
from jquant.models import Transformer
from jquant.models.io import StackInputs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Picking:
    """How tokens are picked. Only `top_k` is compiled in.

    Attributes:
        top_k: None decodes greedily.
        end_tokens: `[E]`, where -1 matches nothing.
    """

    top_k: int | None = dataclasses.field(metadata={"static": True})
    key: jax.Array
    temperature: jax.Array
    top_p: jax.Array
    min_new_tokens: jax.Array
    end_tokens: jax.Array
    pad_token: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Progress:
    """Attributes:
    last: `[B]`, each row's newest token, which is not in the cache yet.
    step: how many tokens have been generated.
    """

    last: jax.Array
    finished: jax.Array
    step: jax.Array


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(model: Transformer, cache: Cache, ids: jax.Array, counts: jax.Array, lengths: jax.Array) -> Cache:
    """Adds the first `counts[b]` of `ids` `[B, T]` to the cache. No logits are computed."""
    inputs = StackInputs(ids=ids, mask=jnp.arange(ids.shape[1]) < counts[:, None], lengths=lengths)
    filled = model.run(inputs, cache=cache).past_key_values
    assert filled is not None
    return filled


@functools.partial(jax.jit, static_argnames=("size", "fixed"), donate_argnames="cache")
def decode(
    model: Transformer, cache: Cache, progress: Progress, picking: Picking, steps: jax.Array, *, size: int, fixed: bool
) -> tuple[Cache, Progress, jax.Array]:
    """Generates up to `steps` tokens a row into `[B, size]`, stopping when every row has ended.

    A `fixed` loop always runs `size` times, idling once it is done: on a GPU, a loop of unknown length waits for the
    host on every turn.
    """
    State = tuple[jax.Array, Cache, Progress, jax.Array]

    def is_running(state: State) -> jax.Array:
        return (state[0] < steps) & ~state[2].finished.all()

    def turn(state: State) -> State:
        index, cache, progress, tokens = state
        running = is_running(state)
        active = running & ~progress.finished
        output = model.run(StackInputs(ids=progress.last[:, None], mask=active[:, None]), cache=cache)
        assert output.logits is not None and output.past_key_values is not None
        token = _pick(output.logits[:, 0], picking, progress.step)
        progress = Progress(
            last=jnp.where(active, token, progress.last),
            finished=progress.finished | (active & (token[:, None] == picking.end_tokens).any(1)),
            step=progress.step + running,
        )
        return (
            index + 1,
            output.past_key_values,
            progress,
            tokens.at[:, index].set(jnp.where(active, token, picking.pad_token)),
        )

    start = (jnp.int32(0), cache, progress, jnp.full((len(progress.last), size), picking.pad_token))
    end = (
        lax.fori_loop(0, size, lambda _, state: turn(state), start)
        if fixed
        else lax.while_loop(is_running, turn, start)
    )
    return end[1:]


def _pick(logits: jax.Array, picking: Picking, step: jax.Array) -> jax.Array:
    banned = jnp.where(step < picking.min_new_tokens, picking.end_tokens, -1)
    logits = logits.at[:, banned].set(-jnp.inf, mode="drop", wrap_negative_indices=False)
    if picking.top_k is None:
        return logits.argmax(-1).astype(jnp.int32)
    key = jax.random.fold_in(picking.key, step)
    return sample(logits, key, picking.temperature, picking.top_k, picking.top_p).astype(jnp.int32)
