"""Turns the attention layers of a traced copy of a model into those of one device."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jquant.models.stack import Stack
from jquant.nn.attention import CrossAttention, SelfAttention
from jquant.nn.context import Context
from jquant.nn.positions import Alibi, RelativeBuckets
from jquant.sharding.devices import Devices
from jquant.sharding.shares import Share, head_shares, places


def shares_of(body: SelfAttention | CrossAttention, shards: int) -> tuple[Share, Share]:
    """The queries and the keys of each shard."""
    kv_heads = body.spec.num_kv_heads if isinstance(body, SelfAttention) else body.spec.num_heads
    return head_shares(body.spec.num_heads, kv_heads, body.spec.head_dim, shards)


def keep_local_heads(model: nnx.Module, devices: Devices) -> None:
    """Inside `shard_map`. The modules were rebuilt for this trace, so the caller's stay as they are."""
    if not devices.model:
        return
    axes, shards = devices.model, devices.count(devices.model)
    modules = [module for _, module in nnx.iter_modules(model)]
    for position, user in _positions(modules):
        heads = functools.partial(_local, shares_of(user, shards)[0], axes)
        if isinstance(position, Alibi):
            vars(position)["slopes"] = heads(jnp.asarray(position.slopes, jnp.float32))
        elif isinstance(position, RelativeBuckets):
            vars(position)["table"] = functools.partial(_local_columns, position.table, heads)
    for body in modules:
        if isinstance(body, SelfAttention):
            queries, keys = shares_of(body, shards)
            body.spec = body.spec.replace(num_heads=queries.local_blocks, num_kv_heads=keys.local_blocks)
        elif isinstance(body, CrossAttention):
            queries, _ = shares_of(body, shards)
            body.spec = body.spec.replace(num_heads=queries.local_blocks)
            body.__class__ = _LocalCrossAttention
            vars(body).update(share=queries, axes=axes)


def _positions(modules: list[nnx.Module]) -> Iterator[tuple[object, SelfAttention]]:
    """Each position encoding, with an attention that uses it."""
    for module in modules:
        if isinstance(module, SelfAttention):
            yield module.position, module
        elif isinstance(module, Stack) and module.position is not None:
            yield module.position, next(module.bodies(SelfAttention))


def _local(share: Share, axes: tuple[str, ...], by_head: jax.Array) -> jax.Array:
    return by_head[..., jnp.asarray(share.blocks)[lax.axis_index(axes)]]


def _local_columns(table: Callable[..., Any], heads: Callable[..., Any], ids: jax.Array) -> jax.Array:
    return heads(table(ids))


class _LocalCrossAttention(CrossAttention):
    """Gives the attention weights of any of the model's heads, whichever device has them."""

    share: Share
    axes: tuple[str, ...]

    def __call__(self, x: jax.Array, context: Context, *arguments: Any, **options: Any) -> jax.Array:
        y = super().__call__(x, context, *arguments, **options)
        context.cross_attentions.append(functools.partial(self._weights, context.cross_attentions.pop()))
        return y

    def _weights(self, local_weights: Callable[[slice], jax.Array], heads: slice) -> jax.Array:
        found = places(np.array(self.share.blocks), self.share.size // self.share.width)[heads]
        shards, local = np.divmod(found, self.share.local_blocks)
        weights = lax.all_gather(local_weights(slice(local.min(), local.max() + 1)), self.axes)
        return weights[shards, :, local - local.min()].swapaxes(0, 1)
