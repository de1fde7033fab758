"""How a model knows where a token stands."""

from jquant.specs.base import Spec


class LongFrequencies(Spec):
    """Sequences longer than `context` rotate every token by other frequencies."""

    context: int
    frequencies: tuple[float, ...]


class GrowingBase(Spec):
    """The frequencies fall as a sequence grows past `context` (dynamic NTK scaling)."""

    context: int
    factor: float


class Rotary(Spec):
    """Rotates feature `i` with feature `i + len(frequencies)`; features beyond those stay as they are.

    Scalings that do not depend on the sequence's length are already part of `frequencies` and `magnitude`.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    long_context: LongFrequencies | GrowingBase | None = None


class Alibi(Spec):
    """Each head's scores fall by its slope for every position of distance."""

    slopes: tuple[float, ...]


class RelativeBuckets(Spec):
    """A learned bias for each head and logarithmic bucket of distance."""

    num_heads: int
    num_buckets: int
    max_distance: int
    bidirectional: bool


class RelativeKeys(Spec):
    """A learned key for each distance, from `behind` positions before the query to `ahead` after it."""

    head_dim: int
    behind: int
    ahead: int


class LearnedPositions(Spec):
    """A table of `size` rows. A sequence starts at row `first`, unless the caller gives position ids."""

    size: int
    first: int = 0


class Sinusoids(Spec):
    """Sines, then cosines, of `(position + offset) * 10000 ** (-i / steps)`. `size` limits the length."""

    steps: float
    offset: int = 0
    size: int | None = None


AttentionPosition = Rotary | Alibi | RelativeBuckets | RelativeKeys
InputPosition = LearnedPositions | Sinusoids
