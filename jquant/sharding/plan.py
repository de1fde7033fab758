"""Decides from a model's structure which features each device computes."""

import math
from typing import Any

from flax import nnx

from jquant import programs
from jquant.errors import InputError
from jquant.models import Transformer
from jquant.models.heads import Head
from jquant.models.stack import Stack
from jquant.nn.attention import CrossAttention, SelfAttention
from jquant.nn.dense import Matrix
from jquant.nn.feed_forward import Experts, FeedForward
from jquant.nn.layer import Layer
from jquant.sharding.devices import Devices
from jquant.sharding.heads import shares_of
from jquant.sharding.layers import ShardedLayer
from jquant.sharding.running import OnMesh
from jquant.sharding.shares import Share, even_share

# Below this, a matrix outside attention and feed-forward layers saves too little to pay for an exchange.
_LARGE_WEIGHTS = 1 << 20


def place_modules(model: nnx.Module, devices: Devices | None) -> None:
    """Gives each module its placement, or takes it away. Every layer must then be assigned its weight again."""
    if devices is not None and not isinstance(model, Transformer):
        raise InputError(f"A mesh takes a model from `jquant.load`, not a {type(model).__name__}.")
    modules: list[Any] = [module for _, module in nnx.iter_modules(model)]
    for module in modules:
        if isinstance(getattr(module, "placement", None), OnMesh):
            del module.placement
    if devices is None:
        return
    programs.take_turns()
    shards = devices.count(devices.model)
    for module in modules:
        if isinstance(module, Layer):
            is_large = module.role in ("embedding", "head") or math.prod(module.weight_shape) >= _LARGE_WEIGHTS
            module.placement = ShardedLayer(devices, is_large=shards > 1 and is_large and isinstance(module, Matrix))
        elif isinstance(module, Transformer | Stack | Head):
            module.placement = OnMesh(devices)  # type: ignore[union-attr]
    for module in modules if shards > 1 else ():
        for layer, inputs, outputs in _pairs(module, shards):
            if not isinstance(layer, Matrix):
                raise InputError(f"A {type(layer).__name__} in the place of a matrix cannot be split; merge it first.")
            layer.placement = ShardedLayer(devices, inputs=inputs, outputs=outputs)


def _pairs(body: nnx.Module, shards: int) -> list[tuple[object, Share | None, tuple[Share, ...]]]:
    """A body's first matrices leave their outputs split, and its last takes them so: one sum for each body."""
    match body:
        case SelfAttention():
            queries, keys = shares_of(body, shards)
            return [(body.qkv, None, (queries, keys, keys)), (body.output, queries, ())]
        case CrossAttention():
            heads, _ = shares_of(body, shards)
            return [(body.query, None, (heads,)), (body.key_value, None, (heads, heads)), (body.output, heads, ())]
        case FeedForward() | Experts():
            hidden = even_share(body.spec.hidden, shards)
            is_gated = isinstance(body, Experts) or body.spec.gated
            return [(body.up, None, (hidden,) * (1 + is_gated)), (body.down, hidden, ())]
    return []
