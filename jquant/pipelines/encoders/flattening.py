"""Flattens a model only when it has changed: walking a small one takes as long as reading a short text."""

import operator

from flax import nnx

from jquant.generation.steps import Weights
from jquant.models import Transformer


class FlatModel:
    def __init__(self, model: Transformer) -> None:
        nodes = [node for _, node in nnx.iter_graph(model)]
        self._modules = [node for node in nodes if isinstance(node, nnx.Module)]
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._seen = self._members()
        self.weights = Weights.of(model)

    def is_current(self) -> bool:
        members = self._members()
        return len(members) == len(self._seen) and all(map(operator.is_, members, self._seen))

    def _members(self) -> list[object]:
        attributes = [value for module in self._modules for value in vars(module).values()]
        return attributes + [variable.get_raw_value() for variable in self._variables]
