"""Which heads or features each device of the model axis computes. All get equally many, so some may be padding."""

import dataclasses
import functools

import numpy as np

from jquant_kernels.bits import pad_to_multiple, round_up

PADDING = -1
# At any width of code, this many are whole 32-bit words. CPU kernels also round this many activations together.
WORD_COLUMNS = 32
_USUAL_GROUPS = (128, 64, WORD_COLUMNS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Share:
    """`size` features in blocks of `width`, of which `blocks` lists each shard's.

    Attributes:
        heads: what to call the blocks, if they are heads.
    """

    size: int
    width: int
    blocks: tuple[tuple[int, ...], ...]
    heads: str | None = None

    @property
    def features(self) -> np.ndarray:
        """`[shards, local features]`, with `PADDING` where a shard has no real one."""
        blocks = np.array(self.blocks)[..., None]
        features = blocks * self.width + np.arange(self.width)
        return np.where((blocks >= 0) & (features < self.size), features, PADDING).reshape(len(blocks), -1)

    @property
    def local_blocks(self) -> int:
        return len(self.blocks[0])

    def excess(self) -> str | None:
        """In words, what the shards together hold beyond `size`."""
        features, unit = self.features, self.width if self.heads else 1
        size, real, held = (int(count) // unit for count in (self.size, (features >= 0).sum(), features.size))
        steps = [f"replicated to {real}"] * (real > size) + [f"padded to {held}"] * (held > real)
        return f"{size} {self.heads or 'features'} {' and '.join(steps)}" if steps else None


def places(features: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` features, an index of it in the flattened `features`; one past the end if it is not there."""
    flat, found = features.ravel(), np.full(size, features.size, np.int32)
    found[flat[flat >= 0]] = np.flatnonzero(flat >= 0)
    return found


def even_share(size: int, shards: int) -> Share:
    """Runs of features. They end where the usual groups of a quantized matrix do, if that takes little padding."""
    widths = [round_up(-(-size // shards), group) for group in _USUAL_GROUPS]
    width = next(width for width in widths if width <= widths[-1] * 17 / 16)
    return Share(size=size, width=width, blocks=tuple((shard,) for shard in range(shards)))


@functools.cache
def head_shares(heads: int, kv_heads: int, head_dim: int, shards: int) -> tuple[Share, Share]:
    """Those of the queries and of the keys, such that every shard holds the keys that its queries read.

    A key head whose queries go to several shards is copied to each. The number of copies is the one that leaves a
    shard the fewest weights.
    """
    readers = heads // kv_heads

    def weights(copies: int) -> int:
        return -(-kv_heads * copies // shards) * (1 + -(-readers // copies))

    copies = min(range(1, readers + 1), key=weights)
    queries = pad_to_multiple(np.arange(heads).reshape(kv_heads, -1), copies, 1, PADDING).reshape(kv_heads * copies, -1)
    keys = np.where(queries[:, :1] >= 0, queries[:, :1] // readers, PADDING)

    def share(rows: np.ndarray, count: int, name: str) -> Share:
        blocks = pad_to_multiple(rows, shards, 0, PADDING).reshape(shards, -1)
        return Share(size=count * head_dim, width=head_dim, blocks=tuple(map(tuple, blocks.tolist())), heads=name)

    return share(queries, heads, "heads"), share(keys, kv_heads, "key heads")
