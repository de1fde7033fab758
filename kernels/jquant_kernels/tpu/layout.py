"""The packed layout, which is the same on every generation.

Outputs run along lanes, padded to 128. Inputs run along sublanes, in strips of 128.

- `codes` is int32 `[..., K * container / 32, N]`. Words are made of cells: halves for integers of up to 4 bits, else
  bytes. Field `f` of a strip's cell `c` is input `f * cells + c`, so one shift and mask give whole registers of 16-bit
  or 8-bit numbers, in order. Integers in 8-bit containers are signed.
- `scale` and `zero` are `[..., runs, N]`, padded to 8 runs, or float32 `[..., 1, N]` if a row has one group.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.backend import Declined
from jquant_kernels.bits import AnyArray, pack_bits, pad_to_multiple, round_up, unpack_bits
from jquant_kernels.qarray import PORTABLE, BackendName, QArray, QFormat
from jquant_kernels.tpu.chip import LANES, SUBLANES

STRIP = 128
_SHORTEST_RUN = STRIP // SUBLANES


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuLayout:
    """Remembers the portable dtypes, which the packed leaves may not have."""

    scale_dtype: np.dtype
    zero_dtype: np.dtype | None
    backend: BackendName = "tpu"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Geometry:
    """The sizes of a packed matrix.

    Attributes:
        inputs: K, padded.
        outputs: N, padded.
        container: the bits that a code takes.
        run: how many inputs share a stored scale, or None for all. A group is a whole number of runs.
    """

    format: QFormat
    inputs: int
    outputs: int
    container: int
    run: int | None

    @classmethod
    def of(cls, weight: QArray) -> "Geometry":
        format, (outputs, inputs) = weight.format, weight.shape[-2:]
        group = format.group_size or inputs
        return cls(
            format=format,
            inputs=round_up(inputs, STRIP),
            outputs=round_up(outputs, LANES),
            container=1 << (format.bits - 1).bit_length(),
            run=None if group >= inputs else math.gcd(group, STRIP),
        )

    @property
    def block_unit(self) -> int:
        """Blocks of inputs start at multiples of this, where 16-bit scales start a register."""
        return 2 * SUBLANES * (self.run or _SHORTEST_RUN)

    @property
    def code_dtype(self) -> jnp.dtype | None:
        """The dtype that the codes have as they lie, if there is one."""
        return jnp.dtype(jnp.int8 if self.format.kind == "int" else self.format.kind) if self.container == 8 else None

    @property
    def fields_per_cell(self) -> int:
        return (16 if self.format.kind == "int" and self.container < 8 else 8) // self.container

    @property
    def midpoint(self) -> int:
        return 1 << (self.format.bits - 1)

    def word_rows(self, inputs: int) -> int:
        return inputs * self.container // 32

    def scale_rows(self, inputs: int) -> int:
        return 1 if self.run is None else round_up(inputs // self.run, SUBLANES)


def pack(weight: QArray) -> QArray:
    format, geometry = weight.format, Geometry.of(weight)
    if format.bits > 8 or format.kind == "float8_e4m3fnuz":
        raise Declined(f"no TPU kernel reads {format} codes")
    if format.group_axis == "output":
        raise Declined("the TPU kernels need groups along the input axis")
    if geometry.run is not None and geometry.run < _SHORTEST_RUN:
        raise Declined(f"the TPU kernels need groups of a multiple of {_SHORTEST_RUN}, not {format.group_size}")

    fields = unpack_bits(weight.codes, format.bits, weight.shape[-1])
    if geometry.code_dtype == jnp.int8:
        fields = fields - np.uint8(geometry.midpoint)
    fields = pad_to_multiple(fields, STRIP)
    fields = _transpose_strips(fields, geometry.fields_per_cell)
    # Flattened, because NumPy changes the item size only along a contiguous axis.
    words = pack_bits(fields, geometry.container).reshape(-1).view(np.int32).reshape(*fields.shape[:-1], -1)
    scale, zero = jax.tree.map(lambda leaf: _pack_groups(leaf, geometry), (weight.scale, weight.zero))
    layout = TpuLayout(scale_dtype=weight.scale.dtype, zero_dtype=None if weight.zero is None else weight.zero.dtype)
    return dataclasses.replace(weight, codes=_onto_lanes(words), scale=scale, zero=zero, layout=layout)


def unpack(weight: QArray, rows: jax.Array | None) -> QArray:
    format, geometry, layout = weight.format, Geometry.of(weight), weight.layout
    assert isinstance(layout, TpuLayout)
    outputs, inputs = weight.shape[-2:]

    def off_lanes(leaf: AnyArray) -> AnyArray:
        return (leaf[..., :outputs] if rows is None else jnp.asarray(leaf)[..., rows]).mT.copy()

    def groups(leaf: AnyArray, dtype: np.dtype | None) -> AnyArray:
        leaf = off_lanes(leaf)
        leaf = leaf.view(dtype) if leaf.dtype == np.int16 else leaf.astype(dtype)
        return leaf[..., :: _runs_per_group(geometry)][..., : format.scale_shape(weight.shape)[-1]]

    fields = unpack_bits(off_lanes(weight.codes).view(np.uint8), geometry.container, geometry.inputs)
    fields = _transpose_strips(fields, STRIP // geometry.fields_per_cell)
    if geometry.code_dtype == jnp.int8:
        fields = fields + np.uint8(geometry.midpoint)
    return dataclasses.replace(
        weight,
        codes=pack_bits(fields[..., :inputs], format.bits),
        scale=groups(weight.scale, layout.scale_dtype),
        zero=None if weight.zero is None else groups(weight.zero, layout.zero_dtype),
        shape=(*fields.shape[:-1], inputs),
        layout=PORTABLE,
    )


def _transpose_strips(fields: AnyArray, rows: int) -> AnyArray:
    """Transposes each strip, seen as a matrix with `rows` rows."""
    return fields.reshape(-1, rows, STRIP // rows).mT.reshape(fields.shape)


def _onto_lanes(leaf: AnyArray) -> AnyArray:
    return pad_to_multiple(leaf.mT, LANES)


def _runs_per_group(geometry: Geometry) -> int:
    group, run = geometry.format.group_size, geometry.run
    return group // run if group and run else 1


def _pack_groups(leaf: AnyArray, geometry: Geometry) -> AnyArray:
    if geometry.run is None:
        return _onto_lanes(leaf.astype(np.float32))
    if leaf.dtype == np.float16:
        leaf = leaf.view(np.int16)
    elif leaf.dtype.itemsize == 1:
        # Exact for zero points and fp8 scales, and one register shape fewer to align blocks to.
        leaf = leaf.astype(jnp.bfloat16)
    rows = geometry.scale_rows(geometry.inputs)
    runs = leaf.repeat(_runs_per_group(geometry), axis=-1)[..., :rows]
    return _onto_lanes(pad_to_multiple(runs, rows))
