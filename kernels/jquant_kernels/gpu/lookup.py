"""Reads rows of a packed matrix. Each thread finds the codes of its own columns, and scales them in float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jquant_kernels.gpu.layout import SLAB, Geometry
from jquant_kernels.gpu.registers import Held, gather
from jquant_kernels.gpu.target import THREADS, Ref, Target, plgpu
from jquant_kernels.qarray import QArray

_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((2 * THREADS,), (64,), (2,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def widths(columns: int) -> list[int]:
    """The columns that a block may take, best guess first."""
    return [width for width in (1024, 512, 2 * THREADS) if columns % width == 0] or [2 * THREADS]


def lookup(target: Target, width: int, dtype: np.dtype, table: QArray, ids: jax.Array) -> jax.Array:
    geometry, format = Geometry.of(table), table.format
    blocks = pl.cdiv(geometry.columns, width)
    inputs = {"ids": ids, "codes": table.codes, "scale": table.scale}
    if table.zero is not None:
        inputs["zero"] = table.zero
    if table.table is not None:
        inputs["values"] = table.table
    elif format.kind != "int":
        inputs["values"] = (
            np.arange(256, dtype=np.uint8).view(jnp.dtype(format.kind)).astype(np.float32).view(np.uint32)
        )

    def body(*all_refs: Ref) -> None:
        refs = dict(zip((*inputs, "out"), all_refs, strict=True))
        token, start = lax.div(lax.axis_index("block"), blocks), lax.rem(lax.axis_index("block"), blocks) * width
        slab, row = lax.div(refs["ids"][token], SLAB), refs["ids"][token].astype(jnp.uint32)
        column = plgpu.broadcasted_iota(jnp.uint32, (width,), 0, layout=_LAYOUT) + start.astype(jnp.uint32)
        column = jnp.minimum(column, geometry.columns - 1)
        word, shift = geometry.locate_code(row, column)
        code = geometry.extract(gather(target, refs["codes"].at[slab], Held(word, _LAYOUT)), shift)
        group = lax.div(column, np.uint32(geometry.group_size or geometry.columns))

        def per_group(name: str) -> jax.Array:
            places = Held(geometry.locate_scale(row, group), _LAYOUT)
            return gather(target, refs[name].at[slab], places).astype(jnp.float32)

        if "values" in refs:
            value = gather(target, refs["values"], Held(code, _LAYOUT))
            weight = lax.bitcast_convert_type(value, jnp.float32) * per_group("scale")
        elif format.zero == "shift":
            weight = code.astype(jnp.float32) * per_group("scale") - per_group("zero")
        else:
            zero = per_group("zero") if format.zero else 1 << format.bits - 1
            weight = (code.astype(jnp.float32) - zero) * per_group("scale")
        refs["out"][token, pl.ds(start, width)] = weight.astype(dtype)

    out = jax.ShapeDtypeStruct((len(ids), blocks * width), dtype)
    launch = target.launch(body, "jquant_lookup", out_type=out, grid=(len(ids) * blocks,), grid_names=("block",))
    return launch(*map(jnp.asarray, inputs.values()))[:, : geometry.columns]
