"""A checkpoint's tensors under tidy names, with a record of which were used."""

import copy
import fnmatch
import re
from collections.abc import Iterable
from typing import Self

import jax.numpy as jnp
import numpy as np

from jquant.checkpoints.linear import Linear, UnreadLinear, in_memory
from jquant.checkpoints.tensors import LazyWeight, Tensors
from jquant.errors import CheckpointError
from jquant.nn.weights import HostWeight

_COMPARED_ROWS = 256
_OLD_SPELLINGS = {
    "gamma": "weight",
    "beta": "bias",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}
_OLD_ENDING = re.compile(rf"(?<=\.)({'|'.join(map(re.escape, _OLD_SPELLINGS))})$")


class Source:
    """`prefixes` are dropped from the names: the same model is saved with and without them."""

    def __init__(self, tensors: Tensors, prefixes: tuple[str, ...]) -> None:
        self._tensors = tensors
        self._saved_names: dict[str, str] = {}
        self._used: set[str] = set()
        self._inputs: int | None = None
        leading = re.compile(f"^(?:{'|'.join(map(re.escape, prefixes))})*")
        for saved in tensors:
            name = _OLD_ENDING.sub(lambda match: _OLD_SPELLINGS[match[0]], leading.sub("", saved))
            if (other := self._saved_names.setdefault(name, saved)) != saved:
                raise CheckpointError(f"The checkpoint has both {other} and {saved}, which name the same tensor.")
        self._modules = {name.rpartition(".")[0] for name in self._saved_names}

    def __contains__(self, name: str) -> bool:
        """Whether the checkpoint has a tensor or a layer of this name."""
        return name in self._saved_names or name in self._modules

    def has_weight(self, layer: str) -> bool:
        return f"{layer}.weight" in self._saved_names

    def as_saved(self, name: str) -> str:
        """The file's name for this tensor, or for this layer's weight."""
        return self._saved_names.get(name) or self._saved_names.get(f"{name}.weight", name)

    def for_inputs(self, count: int) -> Self:
        """The same source, for layers known to have this many inputs. Not every format records that."""
        twin = copy.copy(self)
        twin._inputs = count
        return twin

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self._tensors[self._saved_name(name)]
        return tensor.decode(self._inputs).shape if isinstance(tensor, LazyWeight) else tensor.shape

    def tensor(self, name: str) -> np.ndarray:
        return Linear(self._saved_name(name), self._weight(name)).floats

    def linear(self, name: str) -> Linear:
        """The layer of this name, or the bare tensor. `layer.weight` is the layer without its bias."""
        return in_memory(self.lazy_linear(name))

    def lazy_linear(self, name: str) -> Linear | UnreadLinear:
        """Like `linear`, but a float matrix stays in its file if it can be read in parts."""
        is_bare = name in self._saved_names
        weight = name if is_bare else f"{name}.weight"
        saved = self._saved_name(weight)
        bias = self.tensor(f"{name}.bias") if not is_bare and f"{name}.bias" in self._saved_names else None
        if bias is not None and bias.ndim != 1:
            raise CheckpointError(f"{self._saved_names[f'{name}.bias']} has shape {bias.shape}; a bias has one axis.")
        if isinstance(tensor := self._tensors[saved], LazyWeight) or tensor.matrix is None:
            return Linear(saved, self._weight(weight), bias)
        self._used.add(weight)
        return UnreadLinear(saved, tensor.matrix, bias)

    def same_weights(self, first: str, second: str) -> bool:
        """Whether two layers hold equal float weights. It does not count as using them."""
        left, right = (self._tensors[self._saved_name(f"{name}.weight")] for name in (first, second))
        if isinstance(left, LazyWeight) or isinstance(right, LazyWeight):
            return False
        if left.shape != right.shape:
            return False
        if left.matrix is None or right.matrix is None:
            return np.array_equal(left.read(), right.read())
        runs = (slice(row, row + _COMPARED_ROWS) for row in range(0, left.shape[0], _COMPARED_ROWS))
        return all(np.array_equal(left.matrix[run], right.matrix[run]) for run in runs)

    def check_claims(self, claimed: Iterable[str], ignored: Iterable[str]) -> None:
        """Fails before anything is read if a claimed layer is absent, or a tensor belongs to none."""
        claimed = dict.fromkeys(claimed)
        if missing := [name for name in claimed if name not in self]:
            raise CheckpointError(f"The checkpoint is missing {_listed([_tensor_name(name) for name in missing])}.")

        def is_claimed(name: str) -> bool:
            return bool(name) and (name in claimed or is_claimed(name.rpartition(".")[0]))

        self._reject([name for name in self._saved_names if not is_claimed(name)], ignored)

    def check_all_used(self, ignored: Iterable[str]) -> None:
        self._reject([name for name in self._saved_names if name not in self._used], ignored)

    def _weight(self, name: str) -> HostWeight:
        saved = self._saved_name(name)
        self._used.add(name)
        tensor = self._tensors[saved]
        if isinstance(tensor, LazyWeight):
            return tensor.decode(self._inputs)
        array = tensor.read()
        if not jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.itemsize < 2:
            raise CheckpointError(f"{saved} has dtype {array.dtype}; expected float32, float16 or bfloat16.")
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def _reject(self, names: list[str], ignored: Iterable[str]) -> None:
        patterns = tuple(ignored)
        unused = [self._saved_names[name] for name in names if not any(fnmatch.fnmatchcase(name, p) for p in patterns)]
        if unused:
            raise CheckpointError(
                f"The checkpoint has unused tensors, which its config does not account for: {_listed(unused)}."
            )

    def _saved_name(self, name: str) -> str:
        if name not in self._saved_names:
            raise CheckpointError(f"The checkpoint is missing {name}.")
        return self._saved_names[name]


def _tensor_name(name: str) -> str:
    return name if name.endswith(("weight", "bias")) else f"{name}.weight"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
