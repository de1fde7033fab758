"""Front ends, stacks, heads and the whole model."""

from typing import Literal

from jquant.specs.base import Spec
from jquant.specs.blocks import Activation, BlockSpec, FeedForward, Norm, SelfAttention
from jquant.specs.positions import InputPosition, LearnedPositions, RelativeBuckets


class Vocabulary(Spec):
    size: int
    width: int


class Tokens(Spec):
    """`norm(projection(embedding * scale) + token_types + positions)`, projected if the widths differ.

    Attributes:
        vocabulary: a table of the stack's own, in place of the model's.
        scale_given: whether `scale` also multiplies embeddings that the caller gives.
        types_are_tokens: whether token types, if a caller gives any, are rows of the embedding table.
    """

    scale: float = 1.0
    scale_given: bool = False
    positions: InputPosition | None = None
    num_token_types: int | None = None
    types_are_tokens: bool = False
    norm: Norm | None = None
    vocabulary: Vocabulary | None = None

    @property
    def first_position(self) -> int:
        return self.positions.first if isinstance(self.positions, LearnedPositions) else 0


class Spectrogram(Spec):
    """Two convolutions over `2 * frames` columns of a mel spectrogram, the second of stride 2, plus positions."""

    num_bands: int
    frames: int


class ConvLayer(Spec):
    channels: int
    size: int
    stride: int


class Waveform(Spec):
    """Strided convolutions over raw samples, a projection, and a grouped convolution that supplies positions.

    Attributes:
        normalized: "time" normalizes each channel of the first layer over time; "channels", each frame of every layer.
    """

    layers: tuple[ConvLayer, ...]
    bias: bool
    activation: Activation
    normalized: Literal["time", "channels"]
    feature_norm: Norm
    position_size: int
    position_groups: int
    norm: Norm | None = None


class Features(Spec):
    """A norm and a projection of ready-made frames."""

    width: int
    norm: Norm


Frontend = Tokens | Spectrogram | Waveform | Features


class Downsampler(Spec):
    """Blocks that each shorten the sequence with strided convolutions, behind a projection if `width` is new.

    Attributes:
        entry: a block that runs first, at the stack's width.
    """

    entry: BlockSpec | None = None
    width: int
    num_blocks: int
    size: int
    stride: int
    norm: Norm
    attention: SelfAttention
    feed_forward: FeedForward


class StackSpec(Spec):
    """Attributes:
    shared_position: a bias that is computed once and added in every block's self-attention.
    projected_width: that of a projection after the final norm.
    """

    width: int
    frontend: Frontend
    blocks: tuple[BlockSpec, ...]
    final_norm: Norm | None = None
    shared_position: RelativeBuckets | None = None
    projected_width: int | None = None
    downsampler: Downsampler | None = None

    @property
    def output_width(self) -> int:
        return (self.projected_width or self.width) if self.downsampler is None else self.downsampler.width

    @property
    def max_length(self) -> int | None:
        """The longest sequence that the position table holds, if the stack has one."""
        if not isinstance(self.frontend, Tokens) or self.frontend.positions is None:
            return None
        size = self.frontend.positions.size
        return None if size is None else size - self.frontend.first_position


class Transform(Spec):
    """`norm(activation(dense(x)))`, on the way into a head."""

    width: int
    activation: Activation = "identity"
    bias: bool = True
    norm: Norm | None = None


class LanguageHead(Spec):
    """Logits over the vocabulary. A tied head multiplies by the model's embedding table."""

    tied: bool
    bias: bool = False
    transform: Transform | None = None
    input_scale: float = 1.0
    soft_cap: float | None = None


class FirstToken(Spec):
    pass


class LastOccurrence(Spec):
    """The last position that holds this token."""

    token_id: int


class Classifier(Spec):
    """Logits over labels: for the pooled position, or for every position if there is no `pooling`."""

    num_labels: int
    pooling: FirstToken | LastOccurrence | None = None
    transform: Transform | None = None


class Spans(Spec):
    """Start and end logits for every position."""


class Pooler(Spec):
    """The transformed first position, as `pooler_output`."""

    transform: Transform


Head = LanguageHead | Classifier | Spans | Pooler


class ModelSpec(Spec):
    """Attributes:
    vocabulary: the embedding table that the stacks and a tied head share.
    decoder_start_id: if set, a call without decoder inputs feeds the decoder this token and then the input.
    """

    vocabulary: Vocabulary | None
    encoder: StackSpec | None = None
    decoder: StackSpec | None = None
    head: Head | None = None
    decoder_start_id: int | None = None
