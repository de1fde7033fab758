"""A 16-entry table as the uint32 words that kernels read.

`prmt` looks up bytes, so beside the float32 entries lie planes: one byte of each entry, in four words. There are low
and high planes for each 16-bit dtype, and a single one that serves when every entry is a whole number that fits a byte.
"""

import jax.numpy as jnp
import numpy as np

from jquant_kernels.bits import AnyArray
from jquant_kernels.qarray import TABLE_SIZE

WORDS_PER_PLANE = 4
# Where each part starts, after the entries themselves.
FLOAT_PLANES = {"bfloat16": 16, "float16": 24}
WHOLE_PLANE = 32
IS_WHOLE = 36
# Added to the entries of the whole plane.
WHOLE_CENTRE = 128


def pack(table: AnyArray) -> AnyArray:
    xp = table.__array_namespace__()
    with np.errstate(over="ignore"):
        halves = [table.astype(jnp.dtype(name)).view(np.uint16) for name in FLOAT_PLANES]
    whole = xp.clip(xp.round(table), -WHOLE_CENTRE, WHOLE_CENTRE - 1)
    planes = [*(plane for half in halves for plane in (half & 0xFF, half >> 8)), whole + WHOLE_CENTRE]
    words = [plane.astype(np.uint8).view(np.uint32) for plane in planes]
    is_whole = xp.all(whole == table, keepdims=True).astype(np.uint32)
    return xp.concatenate([table.view(np.uint32), *words, is_whole])


def unpack(words: AnyArray) -> AnyArray:
    return words[:TABLE_SIZE].view(np.float32)
