"""The leaves of a model: modules that hold one weight and perhaps a bias."""

from collections.abc import Iterator
from typing import ClassVar, Literal, NoReturn

import jax
import numpy as np
from flax import nnx

import jquant_kernels
from jquant.errors import SchemeError
from jquant.nn.placement import LayerPlacement
from jquant.nn.rounding import rounded
from jquant.nn.weights import Composite, HostWeight, Weight, map_matrices, parts_of
from jquant_kernels import BackendName, QArray
from jquant_kernels.dispatch.backends import packed

type Role = Literal["dense", "embedding", "head"]


class QParam(nnx.Variable[QArray | Composite]):
    """A quantized weight. It is no `nnx.Param`, so `nnx.grad` and optimizers leave it alone."""

    def __getitem__(self, key: object) -> NoReturn:
        raise SchemeError(
            "This weight is quantized and cannot be read as an array; call the layer (`attend` for a tied head), or "
            "give it a rule of None."
        )


class Layer(nnx.Module):
    """Holds placeholders until `assign` fills it.

    Attributes:
        weight_shape: the weight's shape with the output axis first, as checkpoints and `QArray` have it.
        role: which of a scheme's recipes quantizes the weight; None keeps it float.
        placement: on a mesh, how the weight is spread. The variables then hold all devices' shards, end to end.
    """

    weight_name: ClassVar[str] = "weight"
    placement: LayerPlacement | None = None

    def __init__(self, weight_shape: tuple[int, ...], *, use_bias: bool = False, role: Role | None = None) -> None:
        self.weight_shape = weight_shape
        self.role = role
        self.backend: BackendName | Literal["auto"] = "auto"
        stored_shape = weight_shape[::-1] if self.weight_name == "kernel" else weight_shape
        setattr(self, self.weight_name, nnx.Param(jax.ShapeDtypeStruct(stored_shape, np.float32)))
        self.bias: nnx.Param[jax.Array] | None = (
            nnx.Param(jax.ShapeDtypeStruct(weight_shape[:1], np.float32)) if use_bias else None  # type: ignore[arg-type]
        )

    @property
    def is_quantized(self) -> bool:
        """Whether the weight or the activations around it are."""
        return isinstance(self.stored_weight(), QArray | Composite)

    def stored_weight(self) -> jax.Array | QArray | Composite:
        return getattr(self, self.weight_name).get_value()

    def float_weight(self) -> jax.Array:
        """The weight of a layer that no scheme quantizes, though a checkpoint may have."""
        (part,) = parts_of(self.stored_weight())
        return jquant_kernels.dequantize(part.weight) if isinstance(part.weight, QArray) else part.weight

    def add_bias(self, x: jax.Array) -> jax.Array:
        """The last step of a layer in one part: the bias, and any rounding that its checkpoint declares."""
        (part,) = parts_of(self.stored_weight())
        return rounded(x if self.bias is None else x + self.bias.get_value(), part.outputs)

    def stored_bias(self) -> jax.Array | None:
        return None if self.bias is None else self.bias.get_value()

    def assign(self, weight: Weight, bias: np.ndarray | jax.Array | None = None, *, backend: str = "auto") -> None:
        """Stores a weight of `weight_shape` where and how the backend reads it. Without a bias, the old one stays."""
        name = self.backend = jquant_kernels.resolve_backend(backend)
        for given, shape in ((weight, self.weight_shape), (bias, self.weight_shape[:1])):
            if given is not None and tuple(given.shape) != shape:
                raise jquant_kernels.OperandError(f"{type(self).__name__} expects shape {shape}, not {given.shape}.")
        if bias is not None and self.bias is None:
            raise jquant_kernels.OperandError(f"This {type(self).__name__} has no bias, but was given one.")
        bias = None if bias is None else np.asarray(bias, np.float32)
        if self.placement is not None:
            self.placement.store(self, weight, bias)
        else:
            self.hold(*jax.tree.map(lambda leaf: _placed(leaf, name), (self.to_stored(weight), bias)))

    def export(self) -> tuple[HostWeight, np.ndarray | None]:
        """The weight and bias on the host, as `assign` takes them."""
        if self.placement is not None:
            return self.placement.export(self)
        return self.from_stored(self.stored_weight()), jax.device_get(self.stored_bias())

    def to_stored(self, weight: Weight) -> HostWeight:
        """A weight, or a shard of one, in the layout that the layer's backend reads. It is still on the host."""
        if isinstance(weight, QArray | Composite):
            return map_matrices(lambda matrix: packed(matrix, self.backend), np.asarray, weight)
        # Vectors are small, and widening them here saves an operation on every call.
        weight = np.asarray(weight, np.float32 if weight.ndim == 1 else None)
        return weight.T if self.weight_name == "kernel" else weight

    def from_stored(self, stored: Weight) -> HostWeight:
        if isinstance(stored, QArray | Composite):
            return jax.device_get(map_matrices(_unpack, np.asarray, stored))
        return np.asarray(stored).T if self.weight_name == "kernel" else np.asarray(stored)

    def hold(self, stored: Weight, bias: jax.Array | None) -> None:
        setattr(self, self.weight_name, QParam(stored) if isinstance(stored, QArray | Composite) else nnx.Param(stored))
        if bias is not None:
            self.bias = nnx.Param(bias)


_unpack = jax.jit(jquant_kernels.unpack)


def _placed(leaf: np.ndarray, backend: BackendName) -> jax.Array:
    return leaf if isinstance(leaf, jax.core.Tracer) else jquant_kernels.place(leaf, backend)


def layers(model: nnx.Module) -> Iterator[tuple[str, Layer]]:
    """Every `Layer` of a model, with its dotted path."""
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Layer):
            yield ".".join(map(str, path)), module


def weight_bytes(model: nnx.Module) -> int:
    """The bytes that a model's variables take in memory."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(model)))
