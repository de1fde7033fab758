"""Cuts a portable weight on the host into shards of one shape, and joins them again. Both are exact."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jquant.nn.weights import HostWeight, from_parts, map_rows, parts_of
from jquant.sharding.shares import PADDING, WORD_COLUMNS, Share, places
from jquant_kernels import QArray, QFormat
from jquant_kernels.bits import packed_width, pad_to_multiple


@dataclasses.dataclass(frozen=True)
class Whole:
    """Every device has the whole weight."""

    reason: str | None = None

    def shard(self, weight: HostWeight, index: int) -> HostWeight:
        return weight

    def joined(self, shards: Sequence[HostWeight]) -> HostWeight:
        return shards[0]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Each shard has some outputs of every fused projection. Padding repeats a real row, and is never used.

    Attributes:
        parts: for each part of the weight, the shares of the projections in it.
    """

    parts: tuple[tuple[Share, ...], ...]

    @classmethod
    def of(cls, weight: HostWeight, sections: Sequence[Share]) -> "Rows | Whole":
        parts, ends = parts_of(weight), list(itertools.accumulate(share.size for share in sections))
        part_ends = list(itertools.accumulate(part.rows for part in parts))
        if not set(part_ends) <= set(ends):
            return Whole("its format changes within a projection")
        bounds = itertools.pairwise([0, *(ends.index(end) + 1 for end in part_ends)])
        return cls(tuple(tuple(sections[first:last]) for first, last in bounds))

    @property
    def rows(self) -> np.ndarray:
        return fused_rows(list(itertools.chain(*self.parts)))

    def shard(self, weight: HostWeight, index: int) -> HostWeight:
        chosen = [fused_rows(sections, padding=0)[index] for sections in self.parts]
        return _taken([weight], chosen)

    def joined(self, shards: Sequence[HostWeight]) -> HostWeight:
        return _taken(shards, [places(fused_rows(part), sum(share.size for share in part)) for part in self.parts])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Columns:
    """Each shard multiplies the inputs that its device computed, and the results are summed.

    A quantized shard has whole groups and whole words, so one that two devices share is on both. Its `order` then
    says which local input each stored column takes, and points past the end for those that take a zero.

    Attributes:
        stored: each shard's stored columns.
        is_reordered: whether the weight has an input order. Its groups then draw on all devices' inputs, and a
            shard's `order` points into those, end to end.
    """

    inputs: Share
    stored: Share
    is_reordered: bool

    @classmethod
    def of(cls, weight: np.ndarray | QArray, inputs: Share) -> "Columns":
        if not isinstance(weight, QArray):
            return cls(inputs=inputs, stored=inputs, is_reordered=False)
        width, shards = math.lcm(WORD_COLUMNS, weight.format.group_size or 1), len(inputs.blocks)
        if weight.order is None:
            runs = [np.unique(features[features >= 0] // width) for features in inputs.features]
        else:
            runs = np.array_split(np.arange(-(-inputs.size // width)), shards)
        longest = max(map(len, runs))
        blocks = tuple((*run.tolist(), *(PADDING,) * (longest - len(run))) for run in runs)
        stored = Share(size=inputs.size, width=width, blocks=blocks)
        return cls(inputs=inputs, stored=stored, is_reordered=weight.order is not None)

    def shard(self, weight: HostWeight, index: int) -> HostWeight:
        stored, inputs = self.stored.features, self.inputs.features
        columns = stored[index]
        if not isinstance(weight, QArray):
            assert isinstance(weight, np.ndarray)
            shard = weight.take(columns, axis=-1)
            shard[..., columns < 0] = 0
            return shard
        order = None
        if self.is_reordered or not np.array_equal(stored, inputs) or (stored < 0).any():
            offered = inputs if self.is_reordered else inputs[index]
            wanted = columns if weight.order is None else weight.order[..., columns]
            order = np.where(columns < 0, offered.size, places(offered, self.inputs.size)[wanted]).astype(np.int32)
            order = np.broadcast_to(order, (*weight.shape[:-2], len(columns)))
        return self._with_blocks([weight], np.array(self.stored.blocks[index]), len(columns), order)

    def joined(self, shards: Sequence[HostWeight]) -> HostWeight:
        size, matrices = self.inputs.size, [shard for shard in shards if isinstance(shard, QArray)]
        columns = places(self.stored.features, size)
        if not matrices:
            return np.concatenate(shards, axis=-1).take(columns, axis=-1)  # type: ignore[arg-type]
        order = None
        if self.is_reordered:
            orders = [np.asarray(matrix.order) for matrix in matrices]
            taken = np.concatenate(orders, axis=-1).take(columns, axis=-1)
            order = self.inputs.features.ravel()[taken].astype(np.int32)
        blocks = places(np.array(self.stored.blocks), -(-size // self.stored.width))
        return self._with_blocks(matrices, blocks, size, order)

    def _with_blocks(
        self, matrices: Sequence[QArray], blocks: np.ndarray, columns: int, order: np.ndarray | None
    ) -> QArray:
        """The first `columns` columns of these blocks of the matrices, which stand side by side."""
        format: QFormat = matrices[0].format

        def select(leaves: Sequence[np.ndarray], per_block: int, count: int) -> np.ndarray:
            whole = pad_to_multiple(leaves[0] if len(leaves) == 1 else np.concatenate(leaves, axis=-1), per_block)
            chosen = whole.reshape(*whole.shape[:-1], -1, per_block).take(blocks, axis=-2)
            return np.ascontiguousarray(chosen.reshape(*whole.shape[:-1], -1)[..., :count])

        def select_groups(*leaves: np.ndarray) -> np.ndarray:
            size = format.group_size
            return leaves[0] if size is None else select(leaves, self.stored.width // size, -(-columns // size))

        block_bytes, row_bytes = (packed_width(count, format.bits) for count in (self.stored.width, columns))
        codes = select([matrix.codes for matrix in matrices], block_bytes, row_bytes)
        scale, zero = jax.tree.map(select_groups, *((matrix.scale, matrix.zero) for matrix in matrices))
        shape = (*codes.shape[:-1], columns)
        return dataclasses.replace(matrices[0], codes=codes, scale=scale, zero=zero, order=order, shape=shape)


type Cut = Whole | Rows | Columns


def fused_rows(sections: Sequence[Share], padding: int = PADDING) -> np.ndarray:
    """`[shards, local rows]`: each shard's rows of a matrix that has these projections, one after the other."""
    starts = itertools.accumulate((share.size for share in sections), initial=0)
    rows = [(share.features, start) for share, start in zip(sections, starts, strict=False)]
    return np.concatenate([np.where(features < 0, padding, features + start) for features, start in rows], axis=1)


def _taken(weights: Sequence[HostWeight], chosen: Sequence[np.ndarray]) -> HostWeight:
    """Some rows of each part, where the same part of all weights is stacked."""
    axis = len(weights[0].shape) - 2

    def take(rows: np.ndarray, *leaves: np.ndarray) -> np.ndarray:
        return (leaves[0] if len(leaves) == 1 else np.concatenate(leaves, axis)).take(rows, axis)

    by_part = zip(chosen, *map(parts_of, weights), strict=True)
    return from_parts([map_rows(functools.partial(take, rows), *parts) for rows, *parts in by_part])
