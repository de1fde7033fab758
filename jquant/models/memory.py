"""Puts an encoder's output into a decoder's cache."""

import dataclasses

import numpy as np

import jquant_kernels
from jquant.cache import Cache
from jquant.models.io import Output
from jquant.models.stack import Stack, as_memory
from jquant.nn.attention import CrossAttention
from jquant_kernels import BackendName, KeyValues, reference


def with_memory(
    empty: Cache, decoder: Stack, encoded: Output, dtype: np.dtype, cache_dtype: np.dtype, backend: BackendName
) -> Cache:
    """The cache with the keys and values of each cross-attention."""
    memory, lengths = as_memory(encoded, dtype)

    def project(body: CrossAttention) -> KeyValues:
        projected = body.project(memory, lengths)
        if cache_dtype != np.int8:
            return KeyValues.of(*(reference.saturate(half, cache_dtype) for half in projected))
        buffers = KeyValues.zeros(len(memory), body.spec.num_heads, memory.shape[1], body.spec.head_dim, cache_dtype)
        return jquant_kernels.append(buffers, *projected, empty.lengths, backend=backend)

    projected = {body.slot: project(body) for body in decoder.bodies(CrossAttention)}
    return dataclasses.replace(empty, memory=projected, memory_lengths=lengths)
