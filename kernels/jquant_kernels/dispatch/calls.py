"""Each operation as a value: its kernels, its form in plain XLA, its name in a tuning table, and operands to try."""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels import reference
from jquant_kernels.backend import Backend, Declined, Kernel, MayRound
from jquant_kernels.dispatch import fallbacks
from jquant_kernels.dispatch.backends import unpack
from jquant_kernels.keyvalues import AttentionOptions, KeyValues
from jquant_kernels.qarray import BackendName, QArray
from jquant_kernels.samples import OUTPUT_PERIOD, abstract, random_block, random_values

# Samples repeat after this many rows, and after this many sequences or tiles. No tile size shares a factor with either.
_ROW_PERIOD, _BATCH_PERIOD = 67, 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Call(abc.ABC):
    """One operation on given operands, of which only the shapes and dtypes matter.

    Attributes:
        may_round: whether a kernel may round float activations.
        resident: which operand is the large one that stays in memory from call to call.
    """

    backend: BackendName
    operands: tuple[Any, ...]
    may_round: MayRound = False
    resident: ClassVar[int] = 1

    def abstract(self) -> Self:
        return dataclasses.replace(self, operands=abstract(self.operands))

    @property
    def key(self) -> str:
        """Shared by calls that the same kernel should suit."""
        return " ".join(map(str, (self.backend, type(self).__name__.lower(), *self._traits())))

    def precision(self, result: np.dtype) -> np.dtype:
        """The dtype whose rounding bounds the error of a `result`."""
        return result

    @abc.abstractmethod
    def _traits(self) -> Sequence[object]: ...

    @abc.abstractmethod
    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        """Kernels that take the operands, the best guess first. Raises `Declined` if there are none."""

    @abc.abstractmethod
    def fallback(self, *operands: Any) -> jax.Array:
        """The operation in plain XLA."""

    @abc.abstractmethod
    def samples(self) -> list[tuple[Any, ...]]:
        """Small random operands on the host, with portable weights, one set for each path through a kernel.

        Repeating them along every axis that is too short gives real operands, whose result repeats likewise.
        """

    @abc.abstractmethod
    def definition(self, *sample: Any) -> jax.Array:
        """The reference's result for a sample. NaN stands where any value will do."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Matmul(Call):
    """Operands: `x`, `weight`, `x_scale`, `bias`, and for a backend that `adds_residuals` perhaps one."""

    dtype: np.dtype

    def precision(self, result: np.dtype) -> np.dtype:
        """A product keeps its own in a wider sum."""
        return self.dtype

    def _traits(self) -> Sequence[object]:
        x, weight = self.operands[:2]
        return _weight_name(weight), f"{x.dtype}>{self.dtype}", _rows(len(x)), *_rounding(self)

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return backend.matmul(self.operands[0], self.operands[1], self.dtype, self.may_round)

    def fallback(self, *operands: Any) -> jax.Array:
        x, weight, x_scale, bias, *residual = operands
        return sum(residual, reference.matmul(x, unpack(weight), x_scale, bias, self.dtype))

    def samples(self) -> list[tuple[Any, ...]]:
        x, weight, x_scale, bias, *residual = self.operands
        x, x_scale, bias = _values(x, _ROW_PERIOD), _scales(x_scale, _ROW_PERIOD), _values(bias, OUTPUT_PERIOD, seed=1)
        residual = [_values(each, _ROW_PERIOD, seed=3)[:, :OUTPUT_PERIOD] for each in residual]
        return [(x, block, x_scale, bias, *residual) for block in _blocks(weight)]

    def definition(self, *sample: Any) -> jax.Array:
        return sum(sample[4:], reference.matmul(*sample[:4]))


class TiledMatmul(Call):
    """Operands: `tiles`, `weight`, `experts`."""

    def _traits(self) -> Sequence[object]:
        tiles, weight, _ = self.operands
        return _weight_name(weight), tiles.dtype, f"{_bucket(len(tiles))}x", _rows(tiles.shape[1]), *_rounding(self)

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return backend.tiled_matmul(self.operands[0], self.operands[1], self.may_round)

    def fallback(self, *operands: Any) -> jax.Array:
        return fallbacks.tiled_matmul(*operands)

    def samples(self) -> list[tuple[Any, ...]]:
        tiles, weight, _ = self.operands
        count = weight.shape[0]
        experts = np.array([count - 1, 0, count // 2, 1 % count, -1], np.int32)[: len(tiles)]
        return [(_values(tiles, len(experts)), block, experts) for block in _blocks(weight)]

    def definition(self, *sample: Any) -> jax.Array:
        tiles, block, experts = sample
        result = fallbacks.tiled_matmul(tiles.astype(jnp.float32), block, experts % block.shape[0])
        return jnp.where(experts[:, None, None] < 0, jnp.nan, result)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Lookup(Call):
    """Operands: `table`, `ids`."""

    dtype: np.dtype
    resident = 0

    def _traits(self) -> Sequence[object]:
        return _weight_name(self.operands[0]), self.dtype, _rows(len(self.operands[1]))

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return backend.lookup(self.operands[0], self.operands[1], self.dtype)

    def fallback(self, *operands: Any) -> jax.Array:
        return reference.dequantize(unpack(*operands)).astype(self.dtype)

    def samples(self) -> list[tuple[Any, ...]]:
        table, ids = self.operands
        spread = np.linspace(table.shape[0] - 1, 0, min(len(ids), _ROW_PERIOD)).astype(np.int32)
        return [(block, spread) for block in _blocks(table)]

    def definition(self, *sample: Any) -> jax.Array:
        block, ids = sample
        return reference.lookup(block, ids % block.shape[0])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FloatMatmul(Call):
    """Operands: `x`, `weight`."""

    transposed: bool

    def _traits(self) -> Sequence[object]:
        x, weight = self.operands
        return weight.dtype, _sizes(weight.shape), "nk" if self.transposed else "kn", x.dtype, _rows(len(x))

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return backend.float_matmul(self.operands[0], self.operands[1], self.transposed)

    def fallback(self, *operands: Any) -> jax.Array:
        x, weight = operands
        return reference.float_matmul(x, weight, self.transposed).astype(x.dtype)

    def samples(self) -> list[tuple[Any, ...]]:
        x, weight = self.operands
        outputs = min(weight.shape[0 if self.transposed else 1], OUTPUT_PERIOD)
        block = random_values((outputs, x.shape[1]), weight.dtype, seed=1)
        return [(_values(x, _ROW_PERIOD), block if self.transposed else block.T)]

    def definition(self, *sample: Any) -> jax.Array:
        return reference.float_matmul(sample[0].astype(jnp.float32), sample[1], self.transposed)


class Append(Call):
    """Operands: `buffer`, `new`, `starts`."""

    resident = 0

    def _traits(self) -> Sequence[object]:
        buffer, new, _ = self.operands
        return buffer.dtype, _sizes(buffer.shape), _rows(new.shape[1])

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return backend.append(*self.operands[:2])

    def fallback(self, *operands: Any) -> jax.Array:
        return reference.append(*operands)

    def samples(self) -> list[tuple[Any, ...]]:
        buffer, new, starts = self.operands
        starts = np.linspace(buffer.shape[2] - 1, 0, min(len(starts), _BATCH_PERIOD)).astype(np.int32)
        return [(_values(buffer, _BATCH_PERIOD), _values(new, _BATCH_PERIOD, seed=1), starts)]

    def definition(self, *sample: Any) -> jax.Array:
        return reference.append(*sample).astype(jnp.float32)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Attention(Call):
    """Operands: `queries`, `cache`, `ends`, `bias`."""

    options: AttentionOptions

    def _traits(self) -> Sequence[object]:
        queries, cache, _, bias = self.operands
        batch, kv_heads, capacity, head_dim = cache.keys.shape
        stored = _sizes((_bucket(batch), kv_heads, _bucket(capacity), head_dim))
        extras = {"window": self.options.window, "cap": self.options.soft_cap, "bias": None if bias is None else 1}
        named = (f"{name}={value}" for name, value in extras.items() if value is not None)
        return cache.keys.dtype, stored, queries.dtype, f"heads={queries.shape[2]}", _rows(queries.shape[1]), *named

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        queries, cache, _, bias = self.operands
        if self.options.packed and self.backend != "cpu":
            raise Declined("only the CPU kernels read packed sequences")
        try:
            return backend.attention(queries, cache, self.options, bias)
        except Declined:
            if self.backend == "gpu" and bias is None and fallbacks.suits_cudnn(queries, self.options):
                return [Kernel("cudnn", functools.partial(fallbacks.jax_attention, options=self.options))]
            raise

    def fallback(self, *operands: Any) -> jax.Array:
        queries, cache, ends, bias = operands
        return fallbacks.attention(queries, cache, ends, bias, self.options)

    def samples(self) -> list[tuple[Any, ...]]:
        queries, cache, _, bias = self.operands
        batch, capacity = min(len(queries), 3), cache.capacity
        cache = KeyValues(
            keys=_values(cache.keys, batch, seed=1),
            values=_values(cache.values, batch, seed=2),
            key_scale=_scales(cache.key_scale, batch, seed=3),
            value_scale=_scales(cache.value_scale, batch, seed=4),
        )
        # Scores of about 2 let a few slots matter, whatever the model's scale.
        spread = 2 / (abs(self.options.scale) * queries.shape[3] ** 0.5 or 1)
        queries = (spread * _values(queries, batch)).astype(queries.dtype)
        ends = np.maximum([capacity * 5 // 8 + 1, capacity, capacity // 9], queries.shape[1]).astype(np.int32)
        return [(queries, cache, np.roll(ends, -turn)[:batch], _values(bias, batch, seed=5)) for turn in range(2)]

    def definition(self, *sample: Any) -> jax.Array:
        return self.fallback(sample[0].astype(jnp.float32), *sample[1:])


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fusion(Call):
    """Small operations for which a backend has one `kernel`. The first `row_operands` lead with the batch."""

    kernel: Kernel = dataclasses.field(repr=False)
    steps: Callable[..., Any] = dataclasses.field(repr=False)
    row_operands: int

    def _traits(self) -> Sequence[object]:
        return self.operands[0].dtype, _sizes(self.operands[0].shape)

    def candidates(self, backend: Backend) -> Sequence[Kernel]:
        return [self.kernel]

    def fallback(self, *operands: Any) -> Any:
        return self.steps(*operands)

    def samples(self) -> list[tuple[Any, ...]]:
        seeds = itertools.count()

        def sample(like: Any, period: int) -> np.ndarray:
            if like.dtype == np.int32:
                return 3 * np.arange(min(len(like), period), dtype=np.int32) + 1
            # Values with a mean of 0 and a spread of 1 would pass through a norm unchanged.
            return (3 * _values(like, period, seed=next(seeds)) + 2).astype(like.dtype)

        rows = jax.tree.map(lambda like: sample(like, _BATCH_PERIOD), self.operands[: self.row_operands])
        return [(*rows, *jax.tree.map(lambda like: sample(like, len(like)), self.operands[self.row_operands :]))]

    def definition(self, *sample: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), self.steps(*sample))


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _rows(count: int) -> str:
    return f"rows<={_bucket(count)}"


def _sizes(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _weight_name(weight: QArray) -> str:
    return f"{weight.format} {_sizes(weight.shape)}"


def _rounding(call: Call) -> list[str]:
    return ["rounded"] if call.may_round else []


def _blocks(weight: QArray) -> list[QArray]:
    """Kernels branch at run time on whether a table holds whole numbers, so a table is tried both ways."""
    portable = jax.eval_shape(unpack, weight)
    return [random_block(portable, whole_table=whole) for whole in ((True,) if weight.table is None else (True, False))]


def _values(like: Any, period: int, *, seed: int = 0) -> Any:
    return None if like is None else random_values((min(len(like), period), *like.shape[1:]), like.dtype, seed=seed)


def _scales(like: Any, period: int, *, seed: int = 2) -> Any:
    """Scales that bring random 8-bit codes to about 1."""
    return None if like is None else (1 + np.abs(_values(like, period, seed=seed))) / like.dtype.type(64)
