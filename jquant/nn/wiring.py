"""Which matrices read which layer's output, by their paths in a model of a given spec."""

from collections.abc import Iterator

import numpy as np

from jquant import specs

_FLOOR = np.float32(1e-5)


def norm_readers(spec: specs.ModelSpec) -> dict[str, tuple[str, ...]]:
    """Each norm of a block whose output goes into matrices and nowhere else, with those matrices.

    A scale for each feature can move between such a norm and its readers without changing the model.
    """
    readers = {}
    for _, block, stage in _stages(spec):
        if stage.norm is not None and all(branch.norm is None for branch in stage.branches):
            readers[f"{block}.{stage.branches[0].name}_norm"] = _entries(block, *stage.branches)
        for branch in stage.branches:
            if branch.norm is not None:
                readers[f"{block}.{branch.name}_norm"] = _entries(block, branch)
    return readers


def hidden_readers(spec: specs.ModelSpec) -> dict[str, tuple[str, ...]]:
    """Likewise the first matrix of each feed-forward layer whose hidden features scale with its rows."""
    return {
        f"{block}.{branch.name}.up": (f"{block}.{branch.name}.down",)
        for _, block, stage in _stages(spec)
        for branch in stage.branches
        if isinstance(body := branch.body, specs.FeedForward) and (body.gated or body.activation == "relu")
    }


def smoothing_factors(activations: np.ndarray, weights: np.ndarray, alpha: float = 0.5) -> np.ndarray:
    """What SmoothQuant divides a norm by and multiplies its readers' columns by, from each feature's largest values."""
    return np.maximum(activations**alpha / np.maximum(weights, _FLOOR) ** (1 - alpha), _FLOOR)


def direct_producers(spec: specs.ModelSpec) -> dict[str, str]:
    """For each matrix whose input is another layer's output, at most through a ReLU, that layer."""
    producers = {reader: norm for norm, readers in norm_readers(spec).items() for reader in readers}
    last_norms: dict[str, str | None] = {}
    for stack, block, stage in _stages(spec):
        norm = last_norms.get(stack, f"{stack}.frontend.norm")
        for branch in stage.branches:
            if norm is not None and stage.norm is None and branch.norm is None:
                producers |= dict.fromkeys(_entries(block, branch), norm)
            match branch.body:
                case specs.FeedForward(gated=False, activation="relu" | "identity"):
                    producers[f"{block}.{branch.name}.down"] = f"{block}.{branch.name}.up"
        last_norms[stack] = f"{block}.{stage.branches[0].name}_post_norm" if stage.post_norm else None
    match spec.head, spec.decoder:
        case specs.LanguageHead(transform=None, input_scale=1), specs.StackSpec(projected_width=None):
            producers["head.output"] = "decoder.final_norm"
    return producers


def _stages(spec: specs.ModelSpec) -> Iterator[tuple[str, str, specs.Stage]]:
    for name, stack in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        for index, block in enumerate(stack.blocks if stack else ()):
            for stage in block.stages:
                yield name, f"{name}.blocks.{index}", stage


def _entries(block: str, *branches: specs.Branch) -> tuple[str, ...]:
    return tuple(f"{block}.{branch.name}.{name}" for branch in branches for name in _first_matrices(branch.body))


def _first_matrices(body: specs.Body) -> tuple[str, ...]:
    match body:
        case specs.SelfAttention():
            return ("qkv",)
        case specs.CrossAttention():
            return ("query",)
        case specs.FeedForward() | specs.GatedConvolution():
            return ("up",)
        case specs.Experts():
            return ("router", "up")
