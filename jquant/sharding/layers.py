"""One layer on a mesh: how its weight is cut, and what the devices exchange around its product."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jquant.errors import InputError
from jquant.nn.dense import Embed, Matrix
from jquant.nn.layer import Layer
from jquant.nn.weights import Composite, HostWeight, Weight, parts_of
from jquant.sharding.cuts import Columns, Cut, Rows, Whole, fused_rows
from jquant.sharding.running import OnMesh, is_on_a_device
from jquant.sharding.shares import Share, even_share, places
from jquant.sharding.storage import Storage
from jquant_kernels import QArray, unpack


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedLayer(OnMesh):
    """The first three attributes follow from the model's spec, and the rest from the weight's format.

    Attributes:
        inputs: the inputs that each device has, unless it has all.
        outputs: for each fused projection, the outputs that each device needs, unless it needs all.
        is_large: whether a layer with whole inputs and outputs is worth splitting.
    """

    inputs: Share | None = None
    outputs: tuple[Share, ...] = ()
    is_large: bool = False
    cut: Cut = Whole()  # noqa: RUF009
    weight: Storage | None = None
    bias: Storage | None = None

    def store(self, layer: Layer, weight: Weight, bias: np.ndarray | None) -> None:
        if bias is None and self.bias is not None:
            bias = self._exported_bias(layer)
        host = jax.device_get(jax.tree.map(_portable, weight, is_leaf=lambda node: isinstance(node, QArray)))
        devices, cut = self.devices, self._cut(layer, host)
        model, fsdp = () if isinstance(cut, Whole) else devices.model, devices.fsdp if isinstance(layer, Matrix) else ()
        storage = Storage(devices=devices, model=model, fsdp=fsdp)
        storage, stored = storage.put(lambda index: layer.to_stored(cut.shard(host, index)), layer.backend)
        bias_storage, stored_bias = None, None
        if bias is not None:
            biases = bias[cut.rows] if isinstance(cut, Rows) else bias[None]
            bias_storage = Storage(devices=devices, model=model if isinstance(cut, Rows) else ())
            bias_storage, stored_bias = bias_storage.put(biases.__getitem__, layer.backend)
        layer.hold(stored, stored_bias)
        layer.placement = dataclasses.replace(self, cut=cut, weight=storage, bias=bias_storage)

    def export(self, layer: Layer) -> tuple[HostWeight, np.ndarray | None]:
        assert self.weight is not None
        shards = [layer.from_stored(shard) for shard in self.weight.get(layer.stored_weight())]
        return self.cut.joined(shards), self._exported_bias(layer)

    def specs(self, module: Layer) -> dict[int, jax.P]:
        stored = ((self.weight, module.stored_weight()), (self.bias, module.stored_bias()))
        return {id(leaf): storage.spec for storage, tree in stored if storage for leaf in jax.tree.leaves(tree)}

    def local_shapes(self, layer: Layer) -> Any:
        assert self.weight is not None
        weight = self.weight.abstract(layer.stored_weight())
        is_fed = isinstance(self.cut, Columns) and isinstance(weight, QArray) and not self.cut.is_reordered
        return dataclasses.replace(weight, order=None) if is_fed else weight

    def multiply(self, layer: Matrix, x: jax.Array, *routing: jax.Array) -> jax.Array:
        if not is_on_a_device():
            if self.inputs or self.outputs:
                raise InputError("This layer is split between devices, and runs only within its model; call the model.")
            return self.run(_multiply, layer, x[None] if x.ndim == 1 else x).reshape(*x.shape[:-1], -1)
        assert self.weight is not None
        axes, cut = self.devices.model, self.cut
        weight, bias = self.weight.gathered(layer.stored_weight(), x), layer.stored_bias()
        if isinstance(cut, Columns):
            x = self._all(x) if cut.is_reordered else x
            if isinstance(weight, QArray) and weight.order is not None:
                x, weight = _fed(x, weight.order, *routing[:1]), dataclasses.replace(weight, order=None)
            y = lax.psum(layer.product(weight, None, x, *routing), axes)
            return y if bias is None else (y + bias).astype(y.dtype)
        if self.inputs is not None:
            x = _selected(self._all(x), places(self.inputs.features, self.inputs.size))
        y = layer.product(weight, bias, x, *routing)
        if isinstance(cut, Rows):
            return y if self.outputs else self._all(y)[..., : layer.weight_shape[-2]]
        return y[..., jnp.asarray(fused_rows(self.outputs))[lax.axis_index(axes)]] if self.outputs else y

    def look_up(self, layer: Embed, ids: jax.Array) -> jax.Array:
        if not is_on_a_device():
            ids = jnp.asarray(ids)
            return self.run(_look_up, layer, ids.reshape(-1)).reshape(*ids.shape, layer.features)
        assert self.weight is not None
        table = self.weight.gathered(layer.stored_weight(), ids)
        if isinstance(self.cut, Whole):
            return layer.rows(table, ids)
        count = table.shape[0]
        is_local = ids // count == lax.axis_index(self.devices.model)
        rows = lax.psum(jnp.where(is_local[..., None], layer.rows(table, ids % count), 0), self.devices.model)
        return jnp.where(((ids >= 0) & (ids < layer.num_embeddings))[..., None], rows, jnp.nan)

    def describe(self) -> str:
        words: list[str | None]
        match self.cut:
            case Whole(reason=reason):
                words = ["replicated" if reason is None else f"replicated, since {reason}"]
            case Rows(parts=parts):
                words = ["inputs gathered" if self.inputs else None]
                words += ["outputs split" if self.outputs else "outputs split and gathered"]
                words += dict.fromkeys(share.excess() for part in parts for share in part)
            case Columns(stored=stored, is_reordered=is_reordered):
                words = ["inputs gathered and split" if is_reordered else "inputs split", stored.excess()]
        if self.weight is not None and self.weight.fsdp:
            words = [*(words if self.weight.model else ()), "fully sharded"]
        return ", ".join(filter(None, words))

    def _cut(self, layer: Layer, weight: HostWeight) -> Cut:
        if not (self.inputs or self.outputs or self.is_large):
            return Whole()
        assert isinstance(layer, Matrix)
        if any(
            isinstance(part.weight, QArray) and part.weight.format.group_axis == "output" for part in parts_of(weight)
        ):
            return Whole("its groups run along the outputs")
        # Rounding a product's inputs or outputs takes all of them, so such a matrix is cut by rows.
        if self.inputs and layer.activations not in ("int8", "fp8") and not isinstance(weight, Composite):
            return Columns.of(weight, self.inputs)
        shards = self.devices.count(self.devices.model)
        return Rows.of(weight, self.outputs or (even_share(layer.weight_shape[-2], shards),))

    def _all(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.devices.model, axis=x.ndim - 1, tiled=True)

    def _exported_bias(self, layer: Layer) -> np.ndarray | None:
        if self.bias is None:
            return None
        bias = np.concatenate(self.bias.get(layer.stored_bias()))
        return bias[places(self.cut.rows, layer.weight_shape[0])] if isinstance(self.cut, Rows) else bias


def _multiply(layer: Matrix, x: jax.Array) -> jax.Array:
    assert layer.placement is not None
    return layer.placement.multiply(layer, x)


def _look_up(layer: Embed, ids: jax.Array) -> jax.Array:
    return layer(ids)


def _portable(node: Any) -> Any:
    return unpack(node) if isinstance(node, QArray) else node


def _selected(x: jax.Array, features: np.ndarray) -> jax.Array:
    is_prefix = np.array_equal(features, np.arange(len(features)))
    return x[..., : len(features)] if is_prefix else x[..., features]


def _fed(x: jax.Array, order: jax.Array, experts: jax.Array | None = None) -> jax.Array:
    """The input of each stored column, which is zero for an index past the end."""
    if experts is None:
        return jnp.take(x, order, axis=-1, mode="fill", fill_value=0)
    return jnp.take_along_axis(x, order[experts], axis=-1, mode="fill", fill_value=0)
