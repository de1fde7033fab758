"""The layers of a block and their residual wiring."""

from typing import Literal

from jquant.specs.base import Spec
from jquant.specs.positions import AttentionPosition

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh", "identity"]


class LayerNorm(Spec):
    epsilon: float
    bias: bool = True


class RMSNorm(Spec):
    epsilon: float


Norm = LayerNorm | RMSNorm


class SelfAttention(Spec):
    """Attributes:
    scale: multiplies the scores; None means `head_dim ** -0.5`.
    window: how many positions a query sees, its own included.
    head_norm: normalizes each query and key head, before any rotation.
    clip: bounds queries, keys and values.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    causal: bool
    qkv_bias: bool
    output_bias: bool
    position: AttentionPosition | None = None
    scale: float | None = None
    window: int | None = None
    soft_cap: float | None = None
    head_norm: Norm | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} key heads evenly")
        if self.window is not None and (self.window < 1 or not self.causal):
            raise ValueError(f"a window must be positive and its attention causal, but it is {self.window}")


class CrossAttention(Spec):
    """Attention over the encoder's output, which has `memory_width` features."""

    num_heads: int
    head_dim: int
    memory_width: int
    bias: bool
    scale: float | None = None


class FeedForward(Spec):
    """Attributes:
    gated: whether the first projection is twice as wide, and its activated first half multiplies the second.
    exceeds_float16: whether trained values overflow float16, so that the second projection needs more range.
    """

    hidden: int
    activation: Activation
    gated: bool
    bias: bool
    exceeds_float16: bool = False


class Experts(Spec):
    """Gated feed-forward experts, of which a softmax router picks `top_k` for each token."""

    count: int
    top_k: int
    hidden: int
    activation: Activation
    renormalize: bool

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError(f"a token cannot pick {self.top_k} of {self.count} experts")


class GatedConvolution(Spec):
    """A conformer's convolution: a gated projection, a causal depthwise convolution, a norm and a projection."""

    kernel_size: int
    activation: Activation
    norm: Norm


Body = SelfAttention | CrossAttention | FeedForward | Experts | GatedConvolution


class Branch(Spec):
    """`scale * output_norm(body(norm(x)))`. `name` is the body's place in the parameter tree."""

    name: str
    body: Body
    norm: Norm | None = None
    output_norm: Norm | None = None
    scale: float = 1.0


class Stage(Spec):
    """`post_norm(x + sum(branch(norm(x))))`. Its norms are named after its first branch."""

    branches: tuple[Branch, ...]
    norm: Norm | None = None
    post_norm: Norm | None = None


class BlockSpec(Spec):
    stages: tuple[Stage, ...]

    @property
    def branches(self) -> tuple[Branch, ...]:
        return tuple(branch for stage in self.stages for branch in stage.branches)


def pre_norm(norm: Norm, **bodies: Body) -> BlockSpec:
    """The bodies in turn, each with a norm on its input."""
    return BlockSpec(stages=tuple(Stage(branches=(branch,), norm=norm) for branch in _branches(bodies)))


def post_norm(norm: Norm, **bodies: Body) -> BlockSpec:
    """The bodies in turn, each with a norm after its residual sum."""
    return BlockSpec(stages=tuple(Stage(branches=(branch,), post_norm=norm) for branch in _branches(bodies)))


def sandwich(norm: Norm, **bodies: Body) -> BlockSpec:
    """The bodies in turn, each with a norm on its input and on its output."""
    return BlockSpec(stages=tuple(Stage(branches=(b,), norm=norm) for b in _branches(bodies, output_norm=norm)))


def parallel(norm: Norm, *, share_norm: bool, **bodies: Body) -> BlockSpec:
    """The bodies side by side, behind one norm or a norm each."""
    shared, own = (norm, None) if share_norm else (None, norm)
    return BlockSpec(stages=(Stage(branches=_branches(bodies, norm=own), norm=shared),))


def _branches(bodies: dict[str, Body], norm: Norm | None = None, output_norm: Norm | None = None) -> tuple[Branch, ...]:
    return tuple(Branch(name=name, body=body, norm=norm, output_norm=output_norm) for name, body in bodies.items())
