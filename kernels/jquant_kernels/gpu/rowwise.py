"""The small kernels between a block's products, in a chained program.

XLA's would do the same work as fast, but the product that follows one of them cannot start until it has ended.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels import reference
from jquant_kernels.backend import Declined
from jquant_kernels.gpu.registers import prefetch
from jquant_kernels.gpu.target import THREADS, Ref, Target, load, plgpu
from jquant_kernels.gpu.tensor_cores import PER_COLUMN, PER_ROW
from jquant_kernels.keyvalues import KeyValues
from jquant_kernels.rowwise import Nonlinearity, Normalization, Rotation

# With more, launches take little of the time.
_MOST_ROWS = 64
# A narrower norm is that of heads, which XLA fuses with their splitting. A wider one would not fit the registers.
_NORM_WIDTHS = range(512, 8192 + 1, THREADS)
_CHUNK = 512

# A block's place along each axis of the grid.
type Place = list[jax.Array]


def suits(target: Target, rows: int) -> bool:
    return target.is_chained and rows <= _MOST_ROWS


def check(target: Target, rows: int, *operands: Any, widths: tuple[int, ...] = ()) -> None:
    if not suits(target, rows):
        raise Declined(f"XLA serves all but chained programs of up to {_MOST_ROWS} rows")
    if any(leaf.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16) for leaf in jax.tree.leaves(operands)):
        raise Declined("the small GPU kernels take float32, bfloat16 and float16")
    if any(width % 8 for width in widths):
        raise Declined("the small GPU kernels take multiples of 8 features")


def check_norm(target: Target, x: jax.Array, norm: Normalization) -> None:
    check(target, len(x), x, norm)
    if x.shape[1] not in _NORM_WIDTHS:
        raise Declined(f"the GPU norm takes widths in {_NORM_WIDTHS}")


def launch(
    target: Target,
    name: str,
    body: Callable[..., None],
    grid: tuple[int, ...],
    result: jax.ShapeDtypeStruct,
    *operands: Any,
    weights: Any = (),
) -> jax.Array:
    """Runs `body(place, *operands, *weights, result)` on references. `weights` are vectors that no cache will hold."""
    leaves, tree = jax.tree.flatten((operands, weights))

    def whole(*refs: Ref) -> None:
        operands, weights = jax.tree.unflatten(tree, refs[:-1])
        target.release_next()
        for ref in jax.tree.leaves(weights):
            prefetch(target, ref)
        target.await_previous()
        block = lax.axis_index("block")
        place = [lax.rem(lax.div(block, math.prod(grid[axis + 1 :])), size) for axis, size in enumerate(grid)]
        body(place, *operands, *weights, refs[-1])

    mesh = {"grid": (math.prod(grid),), "grid_names": ("block",)}
    return target.launch(whole, name, is_exact=True, out_type=result, **mesh)(*leaves)


def read(ref: Ref) -> jax.Array:
    """A vector of a multiple of 8 elements, in float32. Threads hold copies of a short one."""
    (width,) = ref.shape
    layout = PER_COLUMN if width % 64 else PER_ROW
    if width % THREADS == 0:
        layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, 4))
    return load(ref, layout).astype(jnp.float32)


def write(ref: Ref, values: jax.Array) -> None:
    # Newer versions refuse a narrow store unless told that it is meant.
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, values.astype(ref.dtype), optimized=False)
    else:
        ref[...] = values.astype(ref.dtype)


def normalize(target: Target, dtype: np.dtype, x: jax.Array, norm: Normalization) -> jax.Array:
    def body(place: Place, x: Ref, norm: Normalization, out: Ref) -> None:
        row, norm = read(x.at[*place]), jax.tree.map(read, norm)
        write(out.at[*place], reference.normalize_by(lambda values: values.sum() / len(values), row, norm))

    return launch(target, "jquant_norm", body, x.shape[:1], jax.ShapeDtypeStruct(x.shape, dtype), x, weights=[norm])


def add_up(target: Target, result: jax.ShapeDtypeStruct, shares: jax.Array, residual: jax.Array | None) -> jax.Array:
    """The sum of `shares` `[count, M, N]` and any `residual`, in the first rows."""
    rows, width = result.shape
    chunk = math.gcd(width, _CHUNK)

    def body(place: Place, shares: Ref, residual: Ref, out: Ref) -> None:
        index = place[0], pl.ds(place[1] * chunk, chunk)
        terms = [shares.at[share] for share in range(shares.shape[0])] + jax.tree.leaves(residual)
        write(out.at[index], functools.reduce(jnp.add, (read(term.at[index]) for term in terms)))

    return launch(target, "jquant_sum", body, (rows, width // chunk), result, shares, residual)


def activate(target: Target, nonlinearity: Nonlinearity, dtype: np.dtype, x: jax.Array) -> jax.Array:
    rows, width = len(x), x.shape[1] // nonlinearity.parts
    chunk = math.gcd(width, _CHUNK // 2)

    def body(place: Place, x: Ref, out: Ref) -> None:
        row, start = place[0], place[1] * chunk
        parts = [read(x.at[row, pl.ds(start + part * width, chunk)]) for part in range(nonlinearity.parts)]
        write(out.at[row, pl.ds(start, chunk)], reference.activate_parts(parts, nonlinearity))

    return launch(
        target, "jquant_activate", body, (rows, width // chunk), jax.ShapeDtypeStruct((rows, width), dtype), x
    )


def split_heads(
    target: Target, heads: jax.Array, rotation: Rotation | None, cache: KeyValues, starts: jax.Array
) -> tuple[jax.Array, KeyValues]:
    """Each block takes one head of one token, and writes in place."""
    batch, count, all_heads, head_dim = heads.shape
    kv_heads, pairs = cache.keys.shape[1], 0 if rotation is None else rotation.cos.shape[2]
    query_heads = all_heads - 2 * kv_heads
    pieces = [(start, size) for start, size in ((0, pairs), (pairs, pairs), (2 * pairs, head_dim - 2 * pairs)) if size]
    keys, values = jax.new_ref(cache.keys), jax.new_ref(cache.values)

    def body(place: Place, heads: Ref, rotation: Rotation | None, starts: Ref, queries: Ref) -> None:
        row, token, head = place
        slot, key_head = starts[row] + token, head - query_heads
        plain = turned = [read(heads.at[*place, pl.ds(*piece)]) for piece in pieces]
        if rotation is not None:
            rotation = jax.tree.map(lambda ref: read(ref.at[row, token]), rotation)
            turned = [*reference.turn(plain[0], plain[1], rotation.cos, rotation.sin), *plain[2:]]

        def write_head(ref: Ref, parts: list[jax.Array]) -> None:
            for piece, part in zip(pieces, parts, strict=True):
                write(ref.at[pl.ds(*piece)], reference.saturate(part.astype(queries.dtype), ref.dtype))

        def append(ref: Ref, head: jax.Array, parts: list[jax.Array]) -> None:
            @pl.when((head >= 0) & (head < kv_heads) & (slot >= 0) & (slot < cache.capacity))
            def _() -> None:
                write_head(ref.at[row, head, slot], parts)

        pl.when(key_head < 0)(lambda: write_head(queries.at[*place], turned))
        append(keys, key_head, turned)
        append(values, key_head - kv_heads, plain)

    result = jax.ShapeDtypeStruct((batch, count, query_heads, head_dim), heads.dtype)
    queries = launch(target, "jquant_heads", body, heads.shape[:3], result, heads, rotation, starts)
    return queries, KeyValues(keys=jax.freeze(keys), values=jax.freeze(values))
