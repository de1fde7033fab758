"""The structures of XLA's `xla/ffi/api/c_api.h`, as far as its versions 0.3 to 0.6 agree and the kernels need."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.flow import call
from jquant_kernels.cpu.codegen.pointers import Pointer, stack
from jquant_kernels.cpu.codegen.values import Value


def _struct(**fields: Any) -> np.dtype:
    return np.dtype(list(fields.items()), align=True)


ADDRESS = SIZE = np.int64
ENUM = np.int32
VERSION = (0, 3)
METADATA_EXTENSION, INVALID_ARGUMENT, SCALAR_ATTRIBUTE = 1, 3, 3
DTYPE_CODES = {
    np.dtype(np.bool): 1,
    np.dtype(np.int8): 2,
    np.dtype(np.int32): 4,
    np.dtype(np.int64): 5,
    np.dtype(np.uint8): 6,
    np.dtype(np.uint32): 8,
    np.dtype(np.float16): 10,
    np.dtype(np.float32): 11,
    np.dtype(jnp.bfloat16): 16,
}

_HEADER = {"struct_size": SIZE, "extension_start": ADDRESS}
_VERSION = _struct(**_HEADER, major_version=np.int32, minor_version=np.int32)
_BUFFERS = _struct(**_HEADER, size=SIZE, types=ADDRESS, items=ADDRESS)
_ATTRIBUTES = _struct(**_HEADER, size=SIZE, types=ADDRESS, names=ADDRESS, items=ADDRESS)
METADATA = _struct(struct_size=SIZE, api_version=_VERSION, traits=np.uint32)
EXTENSION = _struct(struct_size=SIZE, type=ENUM, next=ADDRESS, metadata=ADDRESS)
SCALAR = _struct(dtype=ENUM, value=ADDRESS)
BUFFER = _struct(**_HEADER, dtype=ENUM, data=ADDRESS, rank=SIZE, dims=ADDRESS)
CALL_FRAME = _struct(**_HEADER, api=ADDRESS, ctx=ADDRESS, stage=ENUM, args=_BUFFERS, rets=_BUFFERS, attrs=_ATTRIBUTES)
API = _struct(
    **_HEADER,
    api_version=_VERSION,
    internal_api=ADDRESS,
    create_error=ADDRESS,
    describe_error=ADDRESS,
    destroy_error=ADDRESS,
    unused=(ADDRESS, 8),
    schedule=ADDRESS,
)
# Each function of the API takes one structure.
ARGUMENTS = {
    "create_error": _struct(**_HEADER, message=ADDRESS, errc=ENUM),
    "destroy_error": _struct(**_HEADER, error=ADDRESS),
    "schedule": _struct(**_HEADER, ctx=ADDRESS, task=ADDRESS, data=ADDRESS),
}


def call_api(frame: Pointer, name: str, **fields: Value | int) -> Value:
    arguments = stack(ARGUMENTS[name])
    for field, value in {"struct_size": arguments.dtype.itemsize, "extension_start": 0, **fields}.items():
        arguments[field].store(value)
    return call(frame["api"].follow(API)[name].follow(np.uint8), arguments)
