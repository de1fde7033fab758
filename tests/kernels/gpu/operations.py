"""The backend's candidates for operands that exist only as shapes, for lowering and compiling."""

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels import AttentionOptions, KeyValues, QFormat
from jquant_kernels.samples import abstract_weight

Shape = jax.ShapeDtypeStruct

INT4 = QFormat(bits=4, group_size=128)
TABLE = QFormat(bits=4, kind="table", group_size=32)
INT8 = QFormat(bits=8, group_size=32)
INT8_ROWS = QFormat(bits=8)
FP8_ROWS = QFormat(bits=8, kind="float8_e4m3fn")
WHOLE_TABLE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127], np.float32)
# The four fused matrices of a Llama-3-8B block.
LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


def matmul(backend, rows, shape, format, dtype=jnp.bfloat16, *, rounded=None, bias=False, scale_dtype=np.float16):
    """Like the others here, gives the candidates and their operands."""
    weight, x = abstract_weight(shape, format, backend.pack, scale_dtype), Shape((rows, shape[1]), rounded or dtype)
    operands = (x, weight, rounded and Shape((rows, 1), jnp.float32), Shape(shape[:1], dtype) if bias else None)
    return backend.matmul(x, weight, jnp.dtype(dtype), False), operands


def tiled_matmul(backend, tile_rows, shape, format):
    weight, x = abstract_weight(shape, format, backend.pack), Shape((4, tile_rows, shape[2]), jnp.bfloat16)
    return backend.tiled_matmul(x, weight, False), (x, weight, Shape((4,), jnp.int32))


def lookup(backend, shape, format, dtype=jnp.bfloat16):
    operands = abstract_weight(shape, format, backend.pack), Shape((5,), jnp.int32)
    return backend.lookup(*operands, jnp.dtype(dtype)), operands


def attention(
    backend, head_dim, cache_dtype, dtype=jnp.bfloat16, *, batch=2, count=1, capacity=4096, bias=None, **options
):
    queries = Shape((batch, count, 32, head_dim), dtype)
    cache = jax.eval_shape(lambda: KeyValues.zeros(batch, 8, capacity, head_dim, cache_dtype))
    kernels = backend.attention(queries, cache, AttentionOptions(scale=0.1, **options), bias)
    return kernels, (queries, cache, Shape((batch,), jnp.int32), bias)
