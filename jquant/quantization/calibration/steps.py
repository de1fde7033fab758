"""Cuts a model into steps that run alone. Like steps share their compiled programs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from flax import nnx

from jquant import specs
from jquant.errors import InputError, SchemeError
from jquant.models import Transformer
from jquant.models.block import Block
from jquant.models.io import Output
from jquant.nn.context import Context
from jquant.nn.dense import Matrix
from jquant.nn.layer import Layer, layers
from jquant.nn.padding import length_mask


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Flow:
    """One batch, between two steps.

    Attributes:
        inputs: those of each stack by its name, with any padding last; for a foreign model, "args" and "kwargs".
        context: the arrays of the current stack's `Context`.
    """

    inputs: dict[str, Any]
    hidden: jax.Array | None = None
    context: dict[str, Any] = dataclasses.field(default_factory=dict)
    encoded: Output | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    """What went into a matrix: float32 `rows` `[M, K]`, zero for padding, and the expert of each if there are any."""

    rows: jax.Array
    experts: jax.Array | None


# Hashable, and equal for like steps.
type Run = Callable[[Any, Flow], Flow]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """Attributes:
    module: holds the model's own layers, so that a change to one of them is a change to the model.
    prefix: what a path in `module` lacks to be one in the model.
    """

    module: nnx.Module
    run: Run
    prefix: str = ""


@dataclasses.dataclass(frozen=True)
class Front:
    """Up to the first block of a stack."""

    stack: str

    def __call__(self, shell: Transformer, flow: Flow) -> Flow:
        found = []

        def stop(x: jax.Array, context: Context) -> jax.Array:
            arrays = {name: value for name, value in vars(context).items() if name not in ("dtype", "backend")}
            # A copy of the containers, which later layers fill.
            found.append(dataclasses.replace(flow, hidden=x, context=jax.tree.map(jnp.asarray, arrays)))
            raise _Stop

        try:
            _run_stack(shell, self.stack, flow, stop)
        except _Stop:
            return found[0]
        raise AssertionError("The stack never reached its blocks.")


@dataclasses.dataclass(frozen=True)
class Stage:
    dtype: jnp.dtype
    backend: Any

    def __call__(self, block: Block, flow: Flow) -> Flow:
        assert flow.hidden is not None
        context = Context(dtype=self.dtype, backend=self.backend, **jax.tree.map(jnp.asarray, flow.context))
        return dataclasses.replace(flow, hidden=block(flow.hidden, context))


@dataclasses.dataclass(frozen=True)
class Tail:
    """From the last block of a stack on, with the head if it is the last stack."""

    stack: str

    def __call__(self, shell: Transformer, flow: Flow) -> Flow:
        for _, layer in layers(getattr(shell, self.stack).frontend):
            vars(layer).pop("observer", None)
        output = _run_stack(shell, self.stack, flow, lambda *_: flow.hidden)
        return Flow(inputs=flow.inputs, encoded=output if self.stack == "encoder" and shell.decoder else None)


def whole(model: Any, flow: Flow) -> Flow:
    try:
        model(*flow.inputs["args"], **flow.inputs["kwargs"])
    except TypeError as error:
        raise InputError(f"The model cannot be called on a calibration batch under jit: {error}") from error
    return flow


def steps(model: nnx.Module) -> Iterator[Step]:
    """In the order in which they run. A foreign model is one step."""
    if not isinstance(model, Transformer):
        yield Step(module=model, run=whole)
        return
    own = dict(layers(model))
    stacks = {name: stack for name in ("encoder", "decoder") if (stack := getattr(model.spec, name))}
    hollow = model.spec.replace(**{name: stack.replace(blocks=()) for name, stack in stacks.items()})
    shell = _grafted(Transformer(hollow, dtype=model.dtype, backend=model.backend), own, "")
    # Grafting makes a copy, so like stages can start from one block.
    alone = functools.cache(lambda stage, width: Block(specs.BlockSpec(stages=(stage,)), width, 0))
    for name, stack in stacks.items():
        yield Step(module=shell, run=Front(name))
        for index, block in enumerate(stack.blocks):
            prefix = f"{name}.blocks.{index}."
            for stage in block.stages:
                module = _grafted(alone(stage, stack.width), own, prefix)
                yield Step(module=module, run=Stage(model.dtype, model.backend), prefix=prefix)
        yield Step(module=shell, run=Tail(name))


def observe(run: Run, parts: Any, flow: Flow) -> tuple[Flow, dict[str, Seen]]:
    """Inside a trace: runs the result of `nnx.split`, and gives what each matrix saw, in the order of their calls."""
    module = nnx.merge(*parts)
    calls: dict[str, list[Seen]] = {}
    trace = jax.extend.core.get_opaque_trace_state()

    def watch(path: str) -> Callable[[jax.Array, jax.Array | None], None]:
        def note(x: jax.Array, experts: jax.Array | None) -> None:
            if jax.extend.core.get_opaque_trace_state() != trace:
                raise SchemeError(
                    f"Calibration cannot see the inputs of {path}, which the model calls inside a JAX transform such "
                    "as jit or remat. Take that transform off, or quantize without data."
                )
            rows = without_padding(x, flow).reshape(-1, x.shape[-1])
            calls.setdefault(path, []).append(Seen(rows, None if experts is None else experts.ravel()))

        return note

    for path, layer in layers(module):
        if isinstance(layer, Matrix):
            vars(layer)["observer"] = watch(path)
    after = run(module, flow)
    return after, {path: jax.tree.map(lambda *each: jnp.concatenate(each), *seen) for path, seen in calls.items()}


def without_padding(x: jax.Array, flow: Flow) -> jax.Array:
    """`x` in float32, with zeros for padding if it is laid out like the sequences."""
    mask = None
    if x is flow.context.get("memory"):
        mask = length_mask(flow.context["memory_lengths"], x.shape[1])
    elif flow.hidden is not None:
        mask = length_mask(flow.context["lengths"], flow.hidden.shape[1])
    elif "kwargs" in flow.inputs:
        mask = flow.inputs["kwargs"].get("attention_mask")
    x = x.astype(jnp.float32)
    if mask is None or x.shape[:-1][:2] != mask.shape:
        return x
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, 0)


class _Stop(Exception):
    """Ends a trace that has what it came for."""


def _run_stack(shell: Transformer, name: str, flow: Flow, blocks: Callable[..., Any]) -> Output:
    """Runs a traced copy of a stack with this function in place of its blocks."""
    stack, inputs = getattr(shell, name), flow.inputs[name]
    vars(stack)["blocks"] = [blocks]
    if name == "encoder" and shell.decoder is not None:
        return stack(inputs, shell.embedding, shell.dtype, shell.backend)
    return shell.run(inputs, encoded=flow.encoded)


def _grafted(module: Any, own: dict[str, Layer], prefix: str) -> Any:
    def graft(path: tuple[object, ...], node: object) -> object:
        if not isinstance(node, Layer):
            return node
        if (name := prefix + ".".join(map(str, path))) not in own:
            raise SchemeError(f"{name} is wrapped, shared or gone; calibrate first, or quantize without data.")
        return own[name]

    return nnx.recursive_map(graft, module)
