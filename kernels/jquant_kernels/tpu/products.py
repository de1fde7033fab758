"""Three ways to multiply the first `inputs` columns of `x` `[M, K]` by a block of weights, into float32 `[M, N]`."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jquant_kernels.tpu.chip import SUBLANES, dot
from jquant_kernels.tpu.unpacking import Block, Ref, spans

type Variant = Literal["spread", "sums", "weights"]

# Inputs in one product where the groups leave a choice: a multiple of every matrix unit's side.
SPAN = 512


def scale_weights(x: Ref, inputs: int, block: Block, operand: jnp.dtype) -> jax.Array:
    """Dequantizes first, at a cost that does not grow with the rows."""
    return _total(dot(x[:, span], block.weights(span).astype(operand)) for span in spans(inputs, SPAN))


def scale_sums(x: Ref, inputs: int, block: Block, operand: jnp.dtype) -> jax.Array:
    """Multiplies by the bare codes, one run at a time, and scales the sums."""

    def one_run(run: int, span: slice) -> jax.Array:
        part = x[:, span]
        return block.scaled_sums(_times_codes(part, block.codes(span).astype(operand)), part, slice(run, run + 1))

    return _total(one_run(run, span) for run, span in enumerate(spans(inputs, block.geometry.run or SPAN)))


def spread_runs(x: Ref, inputs: int, block: Block, operand: jnp.dtype) -> jax.Array:
    """Scales the sums too, but fills the matrix unit however short the runs are.

    Each row of `x` becomes 8 rows that keep one run in 8 each. One product then gives the sums of 8 runs in the
    sublanes of a register, which is how their scales lie.
    """
    rows, run = x.shape[0], block.geometry.run
    assert run is not None
    sublane, column = (lax.broadcasted_iota(jnp.int32, (SUBLANES, inputs), axis) for axis in range(2))
    kept = (column >> (run.bit_length() - 1)) & (SUBLANES - 1) == sublane
    wide = x[:, :inputs].astype(jnp.float32)
    spread = jnp.concatenate([jnp.where(kept, wide[row : row + 1], jnp.float32(0)) for row in range(rows)])

    def eight_runs(index: int, span: slice) -> jax.Array:
        part = spread[:, span]
        sums = _times_codes(part.astype(x.dtype), block.codes(span).astype(operand))
        runs = slice(index * SUBLANES, (index + 1) * SUBLANES)
        return block.scaled_sums(sums.reshape(rows, SUBLANES, -1), part.reshape(rows, SUBLANES, -1), runs)

    return _total(eight_runs(index, span) for index, span in enumerate(spans(inputs, SUBLANES * run))).sum(1)


def _times_codes(x: jax.Array, codes: jax.Array) -> jax.Array:
    if x.dtype != jnp.float32:
        return dot(x, codes)
    # These were float16, and each is the exact sum of two bfloat16 numbers: twice the rows, but one pass of the codes.
    high = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -0x10000, jnp.float32)
    both = dot(jnp.concatenate([high, x - high]).astype(jnp.bfloat16), codes)
    return both[: len(x)] + both[len(x) :]


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    # Unrolled, so that the compiler can overlap one span's unpacking with the product of the span before.
    return functools.reduce(operator.add, terms)


PRODUCTS: dict[Variant, Callable[[Ref, int, Block, jnp.dtype], jax.Array]] = {
    "spread": spread_runs,
    "sums": scale_sums,
    "weights": scale_weights,
}
