"""The shapes in which a matmul can run, and a guess at the best ones. None of the guesses has been timed."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jquant_kernels.gpu.layout import CHUNK, GROUPS_PER_COPY, SLAB, Geometry
from jquant_kernels.gpu.target import Target
from jquant_kernels.qarray import QArray

_MOST_CANDIDATES = 9
_LARGEST_CLUSTER = 8
# Barriers, alignment and what the driver keeps for each block.
_RESERVED_BYTES = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """`batches` products of `[tokens, K]` by `weight`, or by one of its experts. Tensor cores multiply in `operand`."""

    target: Target
    weight: QArray
    batches: int
    tokens: int
    operand: np.dtype

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self.weight)

    @property
    def slabs(self) -> int:
        return pl.cdiv(self.weight.shape[-2], SLAB)

    @property
    def promotes(self) -> bool:
        """Fp8 tensor cores add with few bits, so each step's sums are added to float32 ones."""
        return self.operand.itemsize == 1 and self.operand != jnp.int8

    def groups_copied(self, step: int) -> int:
        groups = pl.cdiv(step, self.geometry.group_size or step)
        return groups if self.target.has_tma else pl.cdiv(groups, GROUPS_PER_COPY) * GROUPS_PER_COPY


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """The work of one block.

    Attributes:
        workers: warpgroups that multiply. They share the activations.
        slabs: runs of 64 outputs for each worker.
        step: columns of K in each of the pipeline's `stages`.
        splits: blocks that share out K.
        clustered: whether those add up their sums themselves, which saves a launch.
    """

    tokens: int
    slabs: int
    step: int
    workers: int = 1
    stages: int = 2
    splits: int = 1
    clustered: bool = False

    def __str__(self) -> str:
        shape = f"m{self.tokens}n{self.workers * self.slabs * SLAB}k{self.step}-stages{self.stages}"
        split = f"-{'cluster' if self.clustered else 'split'}{self.splits}" if self.splits > 1 else ""
        return f"{'prefill' if self.workers > 1 or self.tokens > 64 else 'decode'}-{shape}{split}"

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        """Blocks along the batches, the outputs and the tokens."""
        return problem.batches, pl.cdiv(problem.slabs, self.workers * self.slabs), pl.cdiv(problem.tokens, self.tokens)


def candidates(problem: Problem) -> list[Tiles]:
    """The best guess, the other shapes, then the first shapes with K split in other ways."""
    shapes = [fitted for shape in _shapes(problem) if (fitted := _fit_step(problem, shape))]
    guesses = [(shape, _guess_splits(problem, shape), True) for shape in shapes]
    for shape, splits, _ in guesses[:2]:
        if shape.workers == 1:
            guesses += [(shape, 2 * splits, True), (shape, max(1, splits // 2), True), (shape, splits, False)]
    found = [_fit_memory(problem, *guess) for guess in guesses]
    return [tiles for tiles in dict.fromkeys(found) if tiles][:_MOST_CANDIDATES]


def _shapes(problem: Problem) -> Iterator[Tiles]:
    """Every block reads all of its activations, so more tokens call for more outputs to a block."""
    tokens = max(8, pl.next_power_of_2(problem.tokens))
    if tokens <= 16:
        tall, wide = Tiles(tokens=tokens, slabs=2, step=128), Tiles(tokens=tokens, slabs=1, step=256)
        yield from (wide, tall) if tokens == 8 else (tall, wide)
        yield Tiles(tokens=tokens, slabs=1, step=128)
        return
    if tokens <= 64:
        yield Tiles(tokens=tokens, slabs=2, step=128 if problem.target.has_wgmma else 64)
        yield Tiles(tokens=tokens, slabs=1, step=128)
        return
    slabs = 1 if problem.promotes else 2
    alone = [Tiles(tokens=64, slabs=2, step=64)]
    if not problem.target.has_wgmma:
        yield from (*alone, Tiles(tokens=64, slabs=1, step=128))
        return
    alone.insert(0, Tiles(tokens=128, slabs=slabs, step=64))
    shared = [Tiles(tokens=128, slabs=slabs, step=64, workers=2), Tiles(tokens=128, slabs=1, step=128, workers=2)]
    if tokens > 128 and not problem.promotes:
        shared.insert(0, Tiles(tokens=256, slabs=1, step=64, workers=2))
    # Two workers take a whole core and do not split K, so they need enough blocks to go round.
    filling = [tiles for tiles in shared if np.prod(tiles.grid(problem)) >= 0.7 * problem.target.chip.cores]
    yield from (*filling, *alone, *shared)


def _fit_step(problem: Problem, tiles: Tiles) -> Tiles | None:
    """`tiles` with a step that divides K and lines up with the groups, if the registers allow one."""
    geometry = problem.geometry
    group_size = geometry.group_size or CHUNK
    steps = [
        step
        for step in range(CHUNK, max(tiles.step, geometry.period) + 1, CHUNK)
        if geometry.padded_columns % step == 0 and (step % group_size == 0 or group_size % step == 0)
    ]
    step = max((step for step in steps if step <= tiles.step), default=steps[0])
    tiles = dataclasses.replace(tiles, step=step, slabs=min(tiles.slabs, problem.slabs))
    while _registers(problem, tiles) > 232:
        if tiles.slabs == 1 and tiles.workers > 1:
            return None
        smaller = {"slabs": 1} if tiles.slabs > 1 else {"tokens": tiles.tokens // 2}
        tiles = dataclasses.replace(tiles, **smaller)  # type: ignore[arg-type]
    return tiles


def _registers(problem: Problem, tiles: Tiles) -> int:
    """About what a thread needs: its sums, one step's weights, and for `mma` some of the activations."""
    sums = tiles.slabs * tiles.tokens // 2 * (2 if problem.promotes else 1)
    weights = tiles.slabs * tiles.step * problem.operand.itemsize // 8
    return sums + weights + 48 + (0 if problem.target.has_wgmma else tiles.tokens // 2)


def _resident_blocks(problem: Problem, tiles: Tiles) -> int:
    return 1 if tiles.workers > 1 else min(4, 512 // _registers(problem, tiles))


def _guess_splits(problem: Problem, tiles: Tiles) -> int:
    """As many as run at once with room to spare, since clusters do not pack tightly, and two steps for each."""
    room = int(0.9 * _resident_blocks(problem, tiles) * problem.target.chip.cores // np.prod(tiles.grid(problem)))
    most = min(room, _LARGEST_CLUSTER, problem.geometry.padded_columns // (2 * tiles.step))
    return 1 if tiles.workers > 1 else 1 << max(1, most).bit_length() - 1


def _fit_memory(problem: Problem, tiles: Tiles, splits: int, clustered: bool) -> Tiles | None:
    """`tiles` with as many stages as let all blocks of a core be resident, if two fit at all."""
    geometry, chip, slabs = problem.geometry, problem.target.chip, tiles.workers * tiles.slabs
    steps = geometry.padded_columns // tiles.step
    if splits > steps:
        return None
    streamed = [] if geometry.scales_sums else [problem.weight.scale, problem.weight.zero]
    group_bytes = sum(leaf.dtype.itemsize for leaf in streamed if leaf is not None)
    slab_bytes = 4 * geometry.words(tiles.step) + problem.groups_copied(tiles.step) * SLAB * group_bytes
    stage = slabs * slab_bytes + tiles.tokens * tiles.step * problem.operand.itemsize
    # Each ring of buffers starts on a multiple of 1,024 bytes.
    fixed = 2 * slabs * SLAB * tiles.tokens + 1024 * slabs * len(streamed) + _RESERVED_BYTES
    blocks = pl.cdiv(int(np.prod(tiles.grid(problem))) * splits, chip.cores)
    budget = chip.shared_bytes // min(blocks, _resident_blocks(problem, tiles)) - fixed
    stages = min(max(2, budget // stage), 6, pl.cdiv(steps, splits))
    if stages * stage + fixed > chip.shared_bytes:
        return None
    inbox = (splits - 1) * 4 * slabs * SLAB * tiles.tokens
    clustered = clustered and problem.target.has_tma and 1 < splits <= _LARGEST_CLUSTER and inbox <= budget
    return dataclasses.replace(tiles, stages=stages, splits=splits, clustered=clustered)
