"""Expressions that say how a layer of ours is made from a checkpoint's layers.

A bare string names a layer or a tensor. Expressions give their rows a block at a time, so that a fused layer is never
whole in floats.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jquant import specs
from jquant.checkpoints.linear import Linear, concatenate
from jquant.checkpoints.source import Source
from jquant.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Fused:
    parts: tuple["Rule", ...]


@dataclasses.dataclass(frozen=True)
class Computed:
    """`function` of the whole operands."""

    function: Callable[..., Linear]
    operands: tuple["Rule", ...]


type Rule = str | Fused | Computed
type Rules = dict[str, Rule]


def evaluate(rule: Rule, source: Source) -> Iterator[Linear]:
    match rule:
        case str():
            yield source.linear(rule)
        case Fused(parts):
            for part in parts:
                yield from evaluate(part, source)
        case Computed(function, operands):
            yield function(*(concatenate(list(evaluate(operand, source))) for operand in operands))


def source_names(rule: Rule) -> Iterator[str]:
    if isinstance(rule, str):
        yield rule
    else:
        for child in rule.parts if isinstance(rule, Fused) else rule.operands:
            yield from source_names(child)


def within(target: str, source: str, rules: Mapping[str, Rule]) -> Rules:
    """`rules` with a prefix on both sides. An empty prefix adds nothing."""

    def prefixed(rule: Rule) -> Rule:
        match rule:
            case str():
                return _joined(source, rule)
            case Fused(parts):
                return Fused(tuple(map(prefixed, parts)))
            case Computed(function, operands):
                return Computed(function, tuple(map(prefixed, operands)))

    return {_joined(target, path): prefixed(rule) for path, rule in rules.items()}


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def each_block(stack: str, source: str, count: int, rules: Mapping[str, Rule], *, first: int = 0) -> Rules:
    """`rules` for each of a stack's blocks, from the list of layers called `source`, from its `first` on."""
    blocks = (within(f"{stack}.blocks.{index}", f"{source}.{first + index}", rules) for index in range(count))
    return {path: rule for block in blocks for path, rule in block.items()}


def fuse(*parts: Rule) -> Rule:
    """The rows of all parts, in order."""
    return Fused(parts)


def select(rule: Rule, rows: np.ndarray, *, of: int) -> Rule:
    """Some of the `of` rows, in a new order."""

    def take(linear: Linear) -> Linear:
        if linear.shape[:1] != (of,):
            raise CheckpointError(f"{linear.name} has shape {linear.shape}, but the config implies {of} rows.")
        return linear.take(rows)

    return Computed(take, (rule,))


def drop_rows(rule: Rule, count: int, *, keep: int) -> Rule:
    """A position table without the rows that its offset skips."""
    return select(rule, np.arange(count, count + keep), of=count + keep)


def regroup(rule: Rule, groups: int, sizes: Sequence[int], order: Sequence[int] | None = None) -> Rule:
    """Sorts `groups` runs of sections of `sizes` rows by section: `q k v q k v` becomes `q q k k v v`.

    `order` lists the sections as they should come out.
    """
    total = groups * sum(sizes)
    sections = np.split(np.arange(total).reshape(groups, -1), np.cumsum(sizes)[:-1], axis=1)
    return select(rule, np.concatenate([sections[i].ravel() for i in order or range(len(sizes))]), of=total)


def qkv_by_group(rule: Rule, attention: specs.SelfAttention) -> Rule:
    """A fused projection that has each key head's queries, key and value together."""
    groups, size = attention.num_kv_heads, attention.head_dim
    return regroup(rule, groups, (attention.num_heads // groups * size, size, size))


def split_rotary_pairs(rule: Rule, *, heads: int, rotated_heads: int, head_dim: int, rotary_dim: int) -> Rule:
    """Moves each interleaved rotary pair `(2i, 2i + 1)` to `(i, i + rotary_dim / 2)`, in the first `rotated_heads`."""
    rows = np.arange(heads * head_dim).reshape(heads, head_dim)
    rows[:rotated_heads, :rotary_dim] = rows[:rotated_heads, np.r_[0:rotary_dim:2, 1:rotary_dim:2]]
    return select(rule, rows.ravel(), of=rows.size)


def map_weight(rule: Rule, function: Callable[[np.ndarray], np.ndarray]) -> Rule:
    return Computed(lambda linear: dataclasses.replace(linear, weight=function(linear.floats)), (rule,))


def transposed(rule: Rule) -> Rule:
    """A float weight that is stored `[in, out]`. Quantizers store theirs output first, so those pass unchanged."""

    def transpose(linear: Linear) -> Linear:
        return dataclasses.replace(linear, weight=linear.weight.T) if isinstance(linear.weight, np.ndarray) else linear

    return Computed(transpose, (rule,))


def plus_one(rule: Rule) -> Rule:
    """A norm that multiplies by `1 + weight`. Sixteen bits would lose most of a small weight in the sum."""
    return map_weight(rule, lambda weight: weight.astype(np.float32) + 1)


def zero_bias(rule: Rule) -> Rule:
    """A layer without a bias, to be fused with layers that have one."""

    def add(linear: Linear) -> Linear:
        zeros = np.zeros(linear.shape[0], np.float32)
        return dataclasses.replace(linear, bias=zeros if linear.bias is None else linear.bias)

    return Computed(add, (rule,))


def with_bias(rule: Rule, bias: Rule | None) -> Rule:
    """A layer with a bias that is stored elsewhere, or with none."""
    if bias is None:
        return Computed(lambda linear: dataclasses.replace(linear, bias=None), (rule,))
    return Computed(lambda linear, vector: dataclasses.replace(linear, bias=vector.floats), (rule, bias))


def ones(count: int) -> Rule:
    """The scale of a norm that has no weights."""
    return Computed(lambda: Linear("ones", np.ones(count, np.float32)), ())


def weight_normalized(layer: str) -> Rule:
    """A convolution that is stored as a direction and a length for each of its taps."""

    def combine(length: Linear, direction: Linear) -> Linear:
        weight = direction.floats.astype(np.float32)
        norms = np.sqrt(np.square(weight).sum((0, 1), keepdims=True, dtype=np.float64))
        if length.shape != norms.shape:
            raise CheckpointError(
                f"{length.name} has shape {length.shape}, but {direction.name} implies {norms.shape}."
            )
        return Linear(direction.name, weight * (length.floats / norms).astype(np.float32))

    return with_bias(Computed(combine, (f"{layer}.weight_g", f"{layer}.weight_v")), f"{layer}.bias")


def conv_windows(rule: Rule) -> Rule:
    """A convolution's `[out, in, size]` as a matrix over time-major windows."""
    return map_weight(rule, lambda w: w.swapaxes(1, 2).reshape(len(w), -1) if w.ndim == 3 else w)


def stacked_experts(rule: Rule) -> Rule:
    """`[experts, out, in]` as the rows of one expert after another."""
    return map_weight(rule, lambda weight: weight.reshape(-1, weight.shape[-1]))
