"""Norms and activation functions, each in one pass over a row."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jquant_kernels.cpu.codegen.ffi import Frame, Handler
from jquant_kernels.cpu.codegen.flow import loop
from jquant_kernels.cpu.codegen.pointers import Pointer, Variable
from jquant_kernels.cpu.codegen.values import (
    Value,
    ceil_div,
    constant,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    where,
)
from jquant_kernels.cpu.codegen.vectors import (
    first_lanes,
    load_some,
    normal_cdf,
    sigmoid,
    store_some,
    tanh,
    vectors_along,
    zeros,
)
from jquant_kernels.rowwise import FunctionName, Nonlinearity, Normalization

_FEATURES_PER_TASK = 8 << 10
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_FUNCTIONS: dict[FunctionName, Callable[[Value], Value]] = {
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * sigmoid(x * multiply_add(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)),
    "identity": lambda x: x,
    "relu": lambda x: maximum(0, x),
    "silu": lambda x: x * sigmoid(x),
    "tanh": tanh,
}


def activated(nonlinearity: Nonlinearity, parts: Sequence[Value]) -> Value:
    """Takes the same columns of each part of a row."""
    values = _FUNCTIONS[nonlinearity.function](parts[0])
    return values * parts[1] if nonlinearity.gated else values


def each_row(frame: Frame, count: Value, width: Value) -> Callable[[Callable[[Value], None]], None]:
    """Runs the decorated function for each of `count` rows, on several threads if they are worth it."""
    per_task = ceil_div(constant(_FEATURES_PER_TASK), width)

    def run(body: Callable[[Value], None]) -> None:
        @frame.parallel(ceil_div(count, per_task))
        def some_rows(task: Value) -> None:
            for row in loop(task * per_task, minimum((task + 1) * per_task, count)):
                body(row)

    return run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Activate(Handler):
    nonlinearity: Nonlinearity

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.call([x], [jax.ShapeDtypeStruct((len(x), x.shape[1] // self.nonlinearity.parts), jnp.float32)])

    def emit(self, frame: Frame) -> None:
        out, (count, width) = frame.result("out", np.float32, None, None)
        x, (_, stride) = frame.operand("x", np.float32, count, width * self.nonlinearity.parts)

        def write(row: Value, column: Value, some: Value | int) -> None:
            source = x + row * stride + column
            parts = [load_some(source + width * part, some) for part in range(self.nonlinearity.parts)]
            store_some(out + row * width + column, activated(self.nonlinearity, parts), some)

        @each_row(frame, count, width)
        def activate(row: Value) -> None:
            for column, some in vectors_along(width):
                write(row, column, some)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(Handler):
    centered: bool
    has_bias: bool

    def __call__(self, x: jax.Array, norm: Normalization) -> jax.Array:
        result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
        return self.call([x, norm.scale, norm.bias], [result], epsilon=np.float32(norm.epsilon))

    def emit(self, frame: Frame) -> None:
        epsilon = frame.attribute("epsilon", np.float32)
        x, (count, width) = frame.operand("x", np.float32, None, None)
        scale, _ = frame.operand("scale", np.float32, width)
        bias = frame.operand("bias", np.float32, width)[0] if self.has_bias else None
        out, _ = frame.result("out", np.float32, count, width)

        @each_row(frame, count, width)
        def normalize(row: Value) -> None:
            source = x + row * width
            center = _mean(source, width, lambda values: values) if self.centered else None

            def centered(values: Value) -> Value:
                return values if center is None else values - center

            variance = _mean(source, width, lambda values: centered(values) * centered(values)) + epsilon
            factor = 1 / intrinsic("sqrt", variance, variance)
            for column, some in vectors_along(width):
                values = centered(load_some(source + column, some)) * factor * load_some(scale + column, some)
                values = values if bias is None else values + load_some(bias + column, some)
                store_some(out + row * width + column, values, some)


def _mean(row: Pointer, width: Value, term: Callable[[Value], Value]) -> Value:
    total = Variable(zeros())
    for column, some in vectors_along(width):
        terms = term(load_some(row + column, some))
        total.value += terms if isinstance(some, int) else where(first_lanes(some), terms, 0)
    return total.value.sum() / width.astype(np.float32)
