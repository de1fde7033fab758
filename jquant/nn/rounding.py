"""The rounding of activations that a checkpoint declares. Values come back as floats, on the grid."""

import dataclasses
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from jquant.errors import SchemeError
from jquant_kernels.bits import AnyArray

Grid = Literal[
    "int4", "uint4", "uint7", "int8", "uint8", "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"
]
RangeRule = Literal["symmetric", "asymmetric", "power_of_two", "microscaling"]

_MANTISSA_BITS = 23
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_TINY = float(np.finfo(np.float32).tiny)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class StaticRounding:
    """`(snap(_divide(x, scale)) - zero) * scale`, with float32 leaves of shape `[1]` or `[features]`.

    A feature whose scale is 0 stays as it is, so that rounded and unrounded outputs can be fused.
    """

    grid: Grid = dataclasses.field(metadata={"static": True})
    scale: AnyArray
    zero: AnyArray | None = None

    def __post_init__(self) -> None:
        _check_choice("grid", self.grid, Grid)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicRounding:
    """Each token, or each `group_size` features of it, gets a scale from its own range.

    Attributes:
        rule: "symmetric" maps the largest magnitude to half the grid's span, and "power_of_two" rounds that scale up.
            "asymmetric" maps the range, with 0 in it, to the whole grid. "microscaling" is the MX formats' exponent.
        per_tensor: whether one scale serves all tokens of a call, so that each result depends on the whole batch.
    """

    grid: Grid
    rule: RangeRule = "symmetric"
    group_size: int | None = None
    per_tensor: bool = False

    def __post_init__(self) -> None:
        _check_choice("grid", self.grid, Grid)
        _check_choice("rule", self.rule, RangeRule)
        if self.grid.startswith("uint") and self.rule != "asymmetric":
            raise SchemeError(f"The grid {self.grid} has no negative values; use the rule 'asymmetric'.")
        if self.rule == ("microscaling" if "int" in self.grid else "asymmetric"):
            raise SchemeError(f"The rule {self.rule!r} does not fit the grid {self.grid}; use 'symmetric'.")
        if self.group_size is not None and (type(self.group_size) is not int or self.group_size < 1 or self.per_tensor):
            raise SchemeError(f"group_size is {self.group_size!r}; use a positive int, and none with per_tensor.")


type Rounding = StaticRounding | DynamicRounding


def rounded(x: jax.Array, rounding: Rounding | None) -> jax.Array:
    """`x` on the grid, in its own dtype. Gradients pass straight through."""
    if rounding is None:
        return x
    values = lax.stop_gradient(x).astype(jnp.float32)
    if isinstance(rounding, StaticRounding):
        scale, zero = lax.stop_gradient((rounding.scale, rounding.zero))
        values = jnp.where(scale > 0, _snap(values, rounding.grid, scale, zero), values)
    elif rounding.per_tensor:
        values = _snap(values, rounding.grid, *_fit(values.ravel(), rounding))
    else:
        width = x.shape[-1]
        size = min(rounding.group_size or width, width)
        # Zeros in a short last group leave its range as it is.
        padded = jnp.pad(values, [*[(0, 0)] * (x.ndim - 1), (0, -width % size)])
        groups = padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)
        values = _snap(groups, rounding.grid, *_fit(groups, rounding)).reshape(padded.shape)[..., :width]
    return values.astype(x.dtype) + (x - lax.stop_gradient(x))


def kernel_activations(rounding: Rounding | None) -> Literal["int8", "fp8"] | None:
    """The mode in which `matmul` multiplies the codes of such inputs, if it has one."""
    match rounding:
        case (
            StaticRounding(zero=None)
            | DynamicRounding(rule="symmetric" | "power_of_two", group_size=None, per_tensor=False)
        ) if rounding.grid in ("int8", "float8_e4m3fn"):
            return "int8" if rounding.grid == "int8" else "fp8"
    return None


def row_scale(x: jax.Array, rounding: Rounding) -> jax.Array:
    """The scale of each row of `x`, or of all, for a rounding that has `kernel_activations`."""
    if isinstance(rounding, StaticRounding):
        return rounding.scale.reshape(())
    return _fit(lax.stop_gradient(x).astype(jnp.float32), rounding)[0]


def _check_choice(name: str, value: object, choices: object) -> None:
    if value not in get_args(choices):
        raise SchemeError(f"Unknown {name} {value!r} for activations; use one of {', '.join(get_args(choices))}.")


def _limits(grid: Grid) -> tuple[float, float]:
    if grid == "uint7":
        return 0, 127
    info = ml_dtypes.iinfo(grid) if "int" in grid else ml_dtypes.finfo(grid)
    return float(info.min), float(info.max)


def _fit(groups: jax.Array, rounding: DynamicRounding) -> tuple[jax.Array, jax.Array | None]:
    """The scale and zero of each run along the last axis."""
    low, high = _limits(rounding.grid)
    if rounding.rule == "asymmetric":
        least, most = groups.min(-1, keepdims=True, initial=0), groups.max(-1, keepdims=True, initial=0)
        scale = jnp.maximum(_divide(most - least, high - low), _TINY)
        return scale, jnp.clip(jnp.rint(low - least / scale), low, high)
    largest = jnp.abs(groups).max(-1, keepdims=True, initial=0)
    scale = _divide(largest, (high - low) / 2)
    if rounding.rule == "power_of_two":
        scale = _leading_power(scale, carry=(1 << _MANTISSA_BITS) - 1)
    elif rounding.rule == "microscaling":
        half_step = 1 << (_MANTISSA_BITS - 1 - ml_dtypes.finfo(rounding.grid).nmant)
        scale = _leading_power(largest, carry=half_step) / 2 ** (int(high).bit_length() - 1)
    return jnp.maximum(scale, _TINY), None


def _snap(x: jax.Array, grid: Grid, scale: jax.Array, zero: jax.Array | None) -> jax.Array:
    low, high = _limits(grid)
    if "int" in grid:
        offset = 0 if zero is None else zero
        return (jnp.clip(jnp.rint(_divide(x, scale)) + offset, low, high) - offset) * scale
    # By arithmetic: not every device has these types, and XLA may drop a cast there and back.
    info, x = ml_dtypes.finfo(grid), jnp.clip(_divide(x, scale), low, high)
    step = jnp.maximum(_leading_power(x), float(info.smallest_normal)) * 2.0**-info.nmant
    return jnp.rint(x / step) * step * scale


def _divide(x: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A true division, where XLA would multiply by the reciprocal of a divisor that it sees to be shared.

    A token's largest value lands on a tie, which that last bit decides.
    """
    return x / jnp.where(jnp.isnan(x), x, divisor)


def _leading_power(x: jax.Array, carry: int = 0) -> jax.Array:
    """The power of two in the float32 `x`, after `carry` is added to its mantissa."""
    return lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + carry) & _EXPONENT_MASK, jnp.float32)
