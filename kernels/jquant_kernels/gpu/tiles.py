"""The shapes in which a matmul can run, and a guess at the best ones. The guesses have been timed on Hopper only."""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jquant_kernels.gpu.layout import CHUNK, GROUPS_PER_COPY, SLAB, Geometry
from jquant_kernels.gpu.target import RESERVED_BYTES, Target
from jquant_kernels.qarray import QArray

_MOST_CANDIDATES = 9
_LARGEST_CLUSTER = 8
_MOST_REGISTERS = 232
# Clusters do not pack tightly, and a few blocks left over for a second round would double the time.
_USABLE_SHARE = 0.88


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
        overlapped: whether the launch may begin while the kernel before it ends (programmatic dependent launch).
    """

    tokens: int
    slabs: int
    step: int
    workers: int = 1
    stages: int = 2
    splits: int = 1
    clustered: bool = False
    overlapped: bool = False

    def __str__(self) -> str:
        shape = f"m{self.tokens}n{self.workers * self.slabs * SLAB}k{self.step}-stages{self.stages}"
        split = f"-{'cluster' if self.clustered else 'split'}{self.splits}" if self.splits > 1 else ""
        return f"{'prefill' if self.tokens >= 64 else 'decode'}-{shape}{split}{'-pdl' * self.overlapped}"

    @property
    def shares(self) -> int:
        """How many sums of each output the kernel leaves for XLA to add up."""
        return 1 if self.clustered else self.splits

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
    if guesses and problem.tokens <= 16:
        # Clusters load the cores unevenly, which costs more than leaving so few sums to XLA.
        guesses.insert(0, (*guesses[0][:2], False))
    found = [tiles for tiles in dict.fromkeys(_fit_memory(problem, *guess) for guess in guesses) if tiles]
    if found and problem.target.has_tma and problem.tokens <= 64:
        best, *others = (dataclasses.replace(tiles, overlapped=True) for tiles in found)
        found = [best, found[0], *others]
    return found[:_MOST_CANDIDATES]


def _shapes(problem: Problem) -> Iterator[Tiles]:
    """Every block reads all of its activations, so more tokens call for more outputs to a block."""
    tokens = max(8, pl.next_power_of_2(problem.tokens))
    if tokens <= 16:
        yield from (Tiles(tokens=tokens, slabs=slabs, step=step) for slabs, step in ((1, 256), (2, 128), (1, 128)))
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
    filling = [tiles for tiles in shared if math.prod(tiles.grid(problem)) >= 0.7 * problem.target.chip.cores]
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
    # `cp.async` deals the activations' 8 x 64 tiles out evenly to four warps.
    while not problem.target.has_tma and tiles.tokens // 8 * step // CHUNK % 4:
        tiles = dataclasses.replace(tiles, tokens=2 * tiles.tokens)
    if _registers(problem, tiles) > _MOST_REGISTERS:
        tiles = dataclasses.replace(tiles, slabs=1)
    return tiles if _registers(problem, tiles) <= _MOST_REGISTERS else None


def _registers(problem: Problem, tiles: Tiles) -> int:
    """About what a thread needs: its sums, one step's weights, and for `mma` some of the activations."""
    sums = tiles.slabs * tiles.tokens // 2 * (2 if problem.promotes else 1)
    weights = tiles.slabs * tiles.step * problem.operand.itemsize // 8
    return sums + weights + 48 + (0 if problem.target.has_wgmma else tiles.tokens // 2)


def _resident_blocks(problem: Problem, tiles: Tiles) -> int:
    return 1 if tiles.workers > 1 else min(4, 512 // _registers(problem, tiles))


def _guess_splits(problem: Problem, tiles: Tiles) -> int:
    """As many as run at once with two steps for each, or half as many if that saves a launch and fills the cores."""
    if tiles.workers > 1:
        return 1
    blocks, cores = math.prod(tiles.grid(problem)), _USABLE_SHARE * problem.target.chip.cores
    room = int(_resident_blocks(problem, tiles) * cores / blocks)
    most = min(room, _LARGEST_CLUSTER, problem.geometry.padded_columns // (2 * tiles.step))
    splits = 1 << max(1, most).bit_length() - 1
    for fewer in (splits, splits // 2):
        fitted = _fit_memory(problem, tiles, fewer, True) if fewer == splits or blocks * fewer >= cores else None
        if fitted and fitted.clustered:
            return fewer
    # Without a cluster each split writes float32 sums, which must stay small beside the weights that it reads.
    sums_per_output = 4 * tiles.grid(problem)[2] * tiles.tokens
    weights_per_output = problem.geometry.padded_columns * problem.geometry.format.bits // 8
    while splits > 1 and splits * sums_per_output > weights_per_output // 4:
        splits //= 2
        if (fitted := _fit_memory(problem, tiles, splits, True)) and fitted.clustered:
            break
    return splits


def _fit_memory(problem: Problem, tiles: Tiles, splits: int, clustered: bool) -> Tiles | None:
    """`tiles` with as many stages as let all blocks of a core be resident, if two fit at all."""
    geometry, chip, slabs = problem.geometry, problem.target.chip, tiles.workers * tiles.slabs
    steps = geometry.padded_columns // tiles.step
    if splits > steps or (tiles.workers > 1 and not problem.target.runs_together(tiles.workers + 1)):
        return None
    streamed = [] if geometry.scales_sums else [problem.weight.scale, problem.weight.zero]
    group_bytes = sum(leaf.dtype.itemsize for leaf in streamed if leaf is not None)
    slab_bytes = 4 * geometry.words(tiles.step) + problem.groups_copied(tiles.step) * SLAB * group_bytes
    stage = slabs * slab_bytes + tiles.tokens * tiles.step * problem.operand.itemsize
    sums = slabs * SLAB * tiles.tokens
    # Each ring of buffers starts on a multiple of 1,024 bytes.
    fixed = 2 * sums + 1024 * slabs * len(streamed) + RESERVED_BYTES
    blocks = math.ceil(math.prod(tiles.grid(problem)) * splits / (_USABLE_SHARE * chip.cores))
    room = chip.shared_bytes // min(blocks, _resident_blocks(problem, tiles))
    clustered &= problem.target.has_tma and 1 < splits <= _LARGEST_CLUSTER and (splits - 1) * 4 * sums <= room - fixed
    clustered &= problem.target.runs_together(splits)
    if splits > 1 and not clustered:
        # Shares are staged in float32.
        fixed += 2 * sums
    stages = min(max(2, (room - fixed) // stage), 6, pl.cdiv(steps, splits))
    if stages * stage + fixed > chip.shared_bytes:
        return None
    return dataclasses.replace(tiles, stages=stages, splits=splits, clustered=clustered)
