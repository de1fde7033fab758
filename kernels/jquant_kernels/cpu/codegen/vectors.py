"""Float32 vectors: reading them from narrower types, their ragged ends, and their functions."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.flow import loop, when
from jquant_kernels.cpu.codegen.isa import LANES, InstructionSet
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable
from jquant_kernels.cpu.codegen.values import (
    Value,
    constant,
    effect,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    vector,
    where,
)

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(jnp.bfloat16))
FLOAT32_EXP_TERMS = 7
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# Adding this to a float leaves the nearest integer in the low bits, on any processor.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
_LOWEST_EXPONENT = -87.0
# The first part has so few bits that its multiples are exact.
_LOG_2_PARTS = (355 / 512, math.log(2) - 355 / 512)
# Fitted for the least greatest error of `x * normal_cdf(x)`.
_NORMAL_TAIL = (6.09261857e-06, 4.35358382e-05, 5.25437438e-05, 3.26033581e-03, 2.11496011e-02, 4.98660564e-02, 1.0)


def zeros() -> Value:
    return constant(0, np.float32, LANES)


def lane_numbers() -> Value:
    return vector(range(LANES), np.int32)


def widen(isa: InstructionSet, stored: Value) -> Value:
    """The float32 values of 8-bit integers, or of any of `FLOAT_DTYPES`."""
    if stored.dtype == np.float32:
        return stored
    if stored.dtype.kind in "iu":
        return stored.astype(np.int32).astype(np.float32)
    if stored.dtype == np.float16 and isa.converts_halves:
        return stored.astype(np.float32)
    bits = stored.view(np.uint16).astype(np.uint32)
    return decode_float(bits, stored.dtype) if stored.dtype == np.float16 else (bits << 16).view(np.float32)


def narrow(values: Value, dtype: np.dtype) -> Value:
    """Float32 values as they are, or as float16, saturating, on a processor that converts halves."""
    if dtype == np.float32:
        return values
    largest = float(np.finfo(np.float16).max)
    return minimum(largest, maximum(-largest, values)).astype(np.float16)


def decode_float(bits: Value, dtype: np.dtype) -> Value:
    """Float16 or fp8 numbers from the low bits of uint32 lanes. No step is subnormal, since XLA flushes those."""
    info = jnp.finfo(dtype)
    sign_bit = info.bits - 1
    magnitude = bits & (1 << sign_bit) - 1
    as_normal = ((magnitude << _MANTISSA_BITS - info.nmant) + (_EXPONENT_BIAS + info.minexp - 1 << 23)).view(np.float32)
    # A subnormal has no leading one, and the exponent of the smallest normal number.
    value = minimum(as_normal, multiply_add(as_normal, 2, -float(info.tiny)))
    past_largest = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}")) + 1
    if past_largest == 1 << sign_bit:
        value = where(bits.equals(past_largest), math.nan, value)
    else:
        value = where(magnitude >= past_largest, math.nan, value)
        if np.isinf(np.array(past_largest, f"u{dtype.itemsize}").view(dtype).astype(np.float32)):
            value = where(magnitude.equals(past_largest), math.inf, value)
    return (value.view(np.uint32) | bits >> sign_bit << 31).view(np.float32)


def load_some(source: Pointer, count: Value | int) -> Value:
    """A vector that reads at most `count` elements and is zero beyond them."""
    if isinstance(count, int):
        return source.load(min(count, LANES)).shuffle([min(lane, count) for lane in range(LANES)])
    nothing = constant(0, f"u{source.dtype.itemsize}", LANES)
    loaded = Variable(nothing)
    # Masks are slow on most processors, so only ragged ends use them.
    with when(count >= LANES):
        loaded.value = source.view(nothing.dtype).load(LANES)
    with when(count < LANES):
        loaded.value = intrinsic("masked.load", nothing, source, first_lanes(count), nothing)
    return loaded.value.view(source.dtype)


def store_some(target: Pointer, values: Value, count: Value | int) -> None:
    """Writes at most `count` lanes."""
    if isinstance(count, int):
        return target.store(values.shuffle(range(min(count, LANES))))
    with when(count >= LANES):
        target.store(values)
    with when(count < LANES):
        effect("masked.store", values, target, first_lanes(count))


def vectors_along(width: Value) -> Iterator[tuple[Value, Value | int]]:
    """Loops along a row, giving a column and how many follow it. Only a ragged end is counted at run time."""
    whole = width // LANES * LANES
    for column in loop(0, whole, LANES):
        yield column, LANES
    with when(whole < width):
        yield whole, width - whole


def vector_or_less(count: Value) -> Iterator[Value | int]:
    """Branches once on whether `count` fills a vector, so that the body's loads and stores need not."""
    with when(count >= LANES):
        yield LANES
    with when(count < LANES):
        yield count


def first_lanes(count: Value) -> Value:
    return lane_numbers() < maximum(minimum(count, LANES), 0).astype(np.int32)


def round_to_int(values: Value) -> Value:
    """The nearest int32, ties to even, for magnitudes below 2 ** 22."""
    return (values + _ROUNDER).view(np.int32) - constant(_ROUNDER, np.float32).view(np.int32)


def round_to_pairs(low: Value, low_factor: Value, high: Value, high_factor: Value) -> Value:
    """Words of two int16: the nearest to each product."""
    first, second = (multiply_add(*each, _ROUNDER).view(np.int32) for each in ((low, low_factor), (high, high_factor)))
    return first & 0xFFFF | second << 16


def largest_magnitude(values: Value) -> Value:
    """NaN if any lane is."""
    return abs(values).view(np.int32).max().view(np.float32)


def exp(x: Value, terms: int = FLOAT32_EXP_TERMS) -> Value:
    """For `x` up to 0. Results that would be subnormal are 0."""
    power, fraction = _split_exp(x, terms)
    return where(x < _LOWEST_EXPONENT, 0, multiply_add(power, fraction, power))


def tanh(x: Value) -> Value:
    power, fraction = _split_exp(abs(x) * -2, FLOAT32_EXP_TERMS)
    exp_minus_one = multiply_add(power, fraction, power - 1)
    magnitude = exp_minus_one / (exp_minus_one + 2)
    return intrinsic("copysign", x, magnitude, x)


def sigmoid(x: Value) -> Value:
    small = exp(0 - abs(x))
    return where(x > 0, 1, small) / (small + 1)


def normal_cdf(x: Value) -> Value:
    """The tail is half the -16th power of a polynomial, a form of Hastings' that needs no exponential."""
    base = constant(_NORMAL_TAIL[0], np.float32)
    for coefficient in _NORMAL_TAIL[1:]:
        base = multiply_add(base, abs(x), coefficient)
    for _ in range(4):
        base *= base
    tail = 0.5 / base
    return where(x > 0, 1 - tail, tail)


def _split_exp(x: Value, terms: int) -> tuple[Value, Value]:
    """A power of two and a small fraction, such that `exp(x)` is `power * (1 + fraction)`."""
    rest = maximum(_LOWEST_EXPONENT, x)
    shifted = multiply_add(rest, 1 / math.log(2), _ROUNDER)
    for part in _LOG_2_PARTS:
        rest = multiply_add(shifted - _ROUNDER, -part, rest)
    series = constant(1 / math.factorial(terms), np.float32)
    for order in range(terms - 1, 0, -1):
        series = multiply_add(series, rest, 1 / math.factorial(order))
    return (shifted.view(np.int32) + _EXPONENT_BIAS << _MANTISSA_BITS).view(np.float32), series * rest
