"""Says which GPU kernels can take an operation."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jquant_kernels import reference
from jquant_kernels.backend import Backend, Declined, Kernel, MayRound
from jquant_kernels.gpu import attention, layout, lookup, rowwise, tiles
from jquant_kernels.gpu.matmul import matmul
from jquant_kernels.gpu.target import Chip, Target, chip_of
from jquant_kernels.gpu.tiles import Problem, Tiles
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import QArray
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation

# Products of int8 numbers are at most 2 ** 14, so this many fit an int32 sum.
_MOST_INT8_COLUMNS = 2**17 - 1


class GpuBackend(Backend):
    """Kernels for `chip`: by default JAX's first device, or an H100 if that is no GPU."""

    platform = "cuda"
    adds_residuals = True

    def __init__(self, *, interpret: bool = False, chip: Chip | None = None) -> None:
        super().__init__(interpret=interpret)
        self._chip = chip

    @property
    def chip(self) -> Chip:
        return self._chip or chip_of(jax.local_devices()[0])

    def pack(self, weight: QArray) -> QArray:
        # Where no kernel can run, XLA reads the portable layout faster than this one.
        Target(self.chip, interpret=False)
        return layout.pack(weight)

    def unpack(self, weight: QArray, rows: jax.Array | None = None) -> QArray:
        return layout.unpack(weight, rows)

    def matmul(self, x: jax.Array, weight: QArray, dtype: np.dtype, may_round: MayRound) -> Sequence[Kernel]:
        def run(
            problem: Problem,
            tiles: Tiles,
            x: jax.Array,
            weight: QArray,
            x_scale: jax.Array | None,
            bias: jax.Array | None,
            residual: jax.Array | None = None,
        ) -> jax.Array:
            x_scale = None if x_scale is None else x_scale[:, 0]
            return matmul(problem, tiles, dtype, x[None], weight, x_scale=x_scale, bias=bias, residual=residual)[0]

        return self._matmuls(run, 1, x, weight, dtype)

    def tiled_matmul(self, x: jax.Array, weight: QArray, may_round: MayRound) -> Sequence[Kernel]:
        def run(problem: Problem, tiles: Tiles, x: jax.Array, weight: QArray, experts: jax.Array) -> jax.Array:
            return matmul(problem, tiles, x.dtype, x, weight, experts=experts)

        return self._matmuls(run, x.shape[0], x, weight, x.dtype)

    def lookup(self, table: QArray, ids: jax.Array, dtype: np.dtype) -> Sequence[Kernel]:
        target = Target(self.chip, self.interpret)
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            raise Declined(f"the GPU lookup gives no {dtype} rows")
        return [
            Kernel(f"gather-k{width}", functools.partial(lookup.lookup, target, width, dtype))
            for width in lookup.widths(table.shape[1])
        ]

    def append(self, buffer: jax.Array, new: jax.Array) -> Sequence[Kernel]:
        if new.shape[:2] != (1, 1):
            raise Declined("XLA scatters several tokens in one launch")
        return [Kernel("scatter-by-head", _append_by_head)]

    def attention(
        self, queries: jax.Array, cache: KeyValues, options: AttentionOptions, bias: jax.Array | None
    ) -> Sequence[Kernel]:
        target = Target(self.chip, self.interpret)
        if bias is not None:
            raise Declined("the GPU attention kernel takes no bias")
        _check_16_bits(queries.dtype)

        def run(tiles: attention.Tiles, queries: jax.Array, cache: KeyValues, ends: jax.Array, _: None) -> jax.Array:
            return attention.attention(target, tiles, options, queries, cache, ends)

        return [
            Kernel(f"{target.instruction}-{each}", functools.partial(run, each))
            for each in attention.candidates(target, queries, cache, options)
        ]

    def normalize(self, x: jax.Array, norm: Normalization, dtype: DTypeLike = np.float32) -> Kernel:
        target, dtype = Target(self.chip, self.interpret), jnp.dtype(dtype)
        rowwise.check_norm(target, x, norm)
        return Kernel(f"norm-{dtype}", functools.partial(rowwise.normalize, target, dtype))

    def activate(self, x: jax.Array, nonlinearity: Nonlinearity, dtype: DTypeLike = np.float32) -> Kernel:
        target, dtype = Target(self.chip, self.interpret), jnp.dtype(dtype)
        rowwise.check(target, len(x), x, widths=(x.shape[1] // nonlinearity.parts,))
        return Kernel(f"{nonlinearity}-{dtype}", functools.partial(rowwise.activate, target, nonlinearity, dtype))

    def split_heads(
        self, heads: jax.Array, kv_heads: int, rotation: Rotation | None, cache: KeyValues | None
    ) -> Kernel:
        target = Target(self.chip, self.interpret)
        if cache is None or jax.sharding.get_abstract_mesh().manual_axes:
            raise Declined("the GPU kernel writes to a cache in place, which Pallas cannot do under `shard_map`")
        widths = heads.shape[3], 0 if rotation is None else rotation.cos.shape[2]
        rowwise.check(target, heads.shape[0] * heads.shape[1], heads, rotation, cache, widths=widths)
        return Kernel("split-heads", functools.partial(rowwise.split_heads, target))

    def _matmuls(
        self, run: Callable[..., jax.Array], batches: int, x: jax.Array, weight: QArray, dtype: np.dtype
    ) -> list[Kernel]:
        target = Target(self.chip, self.interpret)
        _check_16_bits(dtype)
        if x.dtype.itemsize > 1:
            _check_16_bits(x.dtype)
        operand = x.dtype if _multiplies_bytes(target, x.dtype, weight) else dtype
        # Kernels may be kept in a cache, and must not keep the weights alive there.
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), weight)
        problem = Problem(target=target, weight=shapes, batches=batches, tokens=x.shape[-2], operand=jnp.dtype(operand))
        variant = target.instruction + ("-w8a8" if problem.operand.itemsize == 1 else "")
        found = tiles.candidates(problem)
        if not found:
            raise Declined(f"no tile of {weight.format} fits this GPU's registers and shared memory")
        return [Kernel(f"{variant}-{each}", functools.partial(run, problem, each)) for each in found]


def _append_by_head(buffer: jax.Array, new: jax.Array, starts: jax.Array) -> jax.Array:
    """XLA turns a scatter of one slice into two launches, one of which reads the slice in case it is out of range."""
    _, heads, *rest = buffer.shape
    rows = reference.append(buffer.reshape(heads, 1, *rest), new.reshape(heads, 1, 1, -1), starts.repeat(heads))
    return rows.reshape(buffer.shape)


def _check_16_bits(dtype: np.dtype) -> None:
    if dtype not in (jnp.bfloat16, jnp.float16):
        raise Declined(f"the GPU kernels compute in bfloat16 or float16, not {dtype}")


def _multiplies_bytes(target: Target, x_dtype: np.dtype, weight: QArray) -> bool:
    """Whether 8-bit tensor cores can take both operands. If not, 8-bit activations are widened, which is exact."""
    format, geometry = weight.format, layout.Geometry.of(weight)
    if format.bits != 8 or not geometry.scales_sums:
        return False
    if format.kind == "int":
        return x_dtype == jnp.int8 and geometry.columns <= _MOST_INT8_COLUMNS
    # Data-centre Blackwell has no fp8 `mma`, and would widen both operands again for every tile.
    has_fp8 = target.chip.capability >= (8, 9) and target.chip.capability[0] not in (10, 11)
    return has_fp8 and format.kind == x_dtype.name == "float8_e4m3fn"
