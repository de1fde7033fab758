"""What the workers do. Each job takes its turn on the device last, so that `functools.partial` can fix the rest."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jquant
import jquant_kernels as kernels
from benchmarks.accelerator.weights import DTYPE, ROTATED_BYTES, Llama, random_matrix, random_model
from benchmarks.accelerator.workers import Result, Turn
from jquant.generation import buckets
from jquant.quantization import Recipe, Scheme
from jquant_kernels import Activations, AttentionOptions, BackendName, KeyValues, QFormat, timing, tuning
from jquant_kernels.backend import Declined
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.dispatch.calls import Call
from jquant_kernels.dispatch.selection import calls_of
from jquant_kernels.dispatch.selfcheck import Trial
from jquant_kernels.samples import abstract_weight, random_values, repeated

# Makes a call in the worker, which alone knows its device.
type MakeCall = Callable[[], Call]
type Jit = Callable[..., Any]


def matmul_call(
    shape: tuple[int, ...], format: QFormat, rows: int, dtype: Any = DTYPE, activations: Activations = "auto"
) -> Call:
    def layer(x: jax.Array, weight: kernels.QArray) -> jax.Array:
        if weight.ndim == 3:
            return kernels.expert_matmul(x, weight, jnp.zeros(rows, jnp.int32))
        # Ragged shapes are the ones that are checked, so they get the bias too.
        return kernels.matmul(x, weight, jnp.zeros(shape[0]) if shape[0] % 128 else None, activations=activations)

    return calls_of(
        layer, jax.ShapeDtypeStruct((rows, shape[-1]), dtype), abstract_weight(shape, format, kernels.pack)
    )[0]


def head_call(model: Llama, scheme: Scheme) -> Call:
    recipe = scheme.recipes(jquant.Transformer(model.spec, dtype=DTYPE, backend=_own()))["head.output"]
    return matmul_call((model.vocabulary, model.width), recipe.format, 1)


def lookup_call(shape: tuple[int, ...], format: QFormat, rows: int) -> Call:
    table = abstract_weight(shape, format, kernels.pack)
    return calls_of(lambda table: kernels.lookup(table, jnp.zeros(rows, jnp.int32), DTYPE), table)[0]


def attention_call(
    model: Llama, batch: int, capacity: int, count: int = 1, cache_dtype: Any = DTYPE, **options: Any
) -> Call:
    def attend() -> jax.Array:
        queries = jnp.zeros((batch, count, model.num_heads, model.head_dim), DTYPE)
        cache = KeyValues.zeros(batch, model.num_kv_heads, capacity, model.head_dim, cache_dtype)
        settings = AttentionOptions(scale=model.head_dim**-0.5, **options)
        return kernels.attention(queries, cache, jnp.zeros(batch, jnp.int32), settings)

    return calls_of(attend)[0]


def describe(copied_bytes: int, turn: Turn) -> Result:
    """The device, and its bandwidth in a copy, counting bytes read and bytes written."""
    device = jax.local_devices()[0]
    source = repeated(random_values((1000,), np.float32), jax.ShapeDtypeStruct((copied_bytes // 4,), np.float32))
    copy = jax.jit(jnp.negative).lower(source).compile()
    with turn.quiet():
        seconds = timing.seconds(lambda: copy(source))
    return {
        "backend": _own(),
        "kind": device.device_kind,
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "copy_bytes_per_second": 2 * source.nbytes / seconds,
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")},
    }


def check(make_call: MakeCall, turn: Turn, *, jit: Jit = jax.jit) -> Result:
    """Checks one candidate of each variant. Those that differ only in their tiles are left to the tuner."""
    call = make_call()
    try:
        candidates = call.candidates(get_backend(call.backend))
    except Declined as declined:
        return {"declined": str(declined)}
    variants = {re.sub(r"\d+", "", kernel.name): kernel for kernel in reversed(candidates)}
    trial = Trial(call)
    faults = {kernel.name: trial.fault(jit(kernel.run)) for kernel in variants.values()}
    passed = [name for name, fault in faults.items() if fault is None]
    return {"passed": passed, "faults": {name: fault for name, fault in faults.items() if fault}}


def tune(make_call: MakeCall, turn: Turn) -> Result:
    try:
        measurement = tuning.measure(make_call(), deadline=turn.deadline, quiet=turn.quiet)
    except Declined as declined:
        return {"declined": str(declined)}
    return dataclasses.asdict(measurement) | {"fastest": measurement.fastest}


def time_block(
    model: Llama, recipe: Recipe | None, backend: str, rows: int, turn: Turn, *, jit: Jit = jax.jit
) -> Result:
    """The four matmuls of a block, in one program."""
    name = kernels.resolve_backend(backend)
    weights = [random_matrix(shape, recipe, name) for shape in model.matrices]
    inputs = [random_values((rows, shape[1]), DTYPE) for shape in model.matrices]

    def block(inputs: list[jax.Array], weights: list[Any]) -> list[jax.Array]:
        if recipe is None:
            return [x @ weight for x, weight in zip(inputs, weights, strict=True)]
        return [kernels.matmul(x, w, activations=recipe.activations) for x, w in zip(inputs, weights, strict=True)]

    rotation = timing.Rotation(block, inputs, timing.copies_of(weights, ROTATED_BYTES), jit=jit)
    used = [kernels.explain(w, rows, DTYPE, recipe.activations).kernel if recipe else "xla" for w in weights]
    with turn.quiet():
        return {"seconds": rotation.seconds(), "bytes": sum(weight.nbytes for weight in weights), "kernels": used}


def time_model(model: Llama, scheme: Scheme, backend: str, tokens: int, turn: Turn) -> Result:
    """`jquant.generate` for one sequence, greedy, from a prompt of one token."""
    built = random_model(model.spec, scheme, kernels.resolve_backend(backend))

    def generate() -> Any:
        return jquant.generate(built, np.ones((1, 1), np.int32), max_new_tokens=tokens, min_new_tokens=tokens)

    return _time_tokens(built, generate, tokens, turn)


def time_loop(model: Llama, scheme: Scheme, tokens: int, turn: Turn, *, jit: Jit) -> Result:
    """The same work in one program, as a loop of `jquant.decode_step`."""
    built = random_model(model.spec, scheme, _own())

    @jit
    def loop(built: jquant.Transformer) -> jax.Array:
        def step(_: jax.Array, state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            logits, cache = jquant.decode_step(built, state[1], state[0])
            return logits.argmax(-1), cache

        cache = built.init_cache(1, buckets.first_capacity(1, tokens, 1))
        return jax.lax.fori_loop(0, tokens, step, (jnp.ones(1, jnp.int32), cache))[0]

    return _time_tokens(built, lambda: loop(built), tokens, turn)


def _time_tokens(built: jquant.Transformer, generate: Callable[[], Any], tokens: int, turn: Turn) -> Result:
    jax.block_until_ready(generate())
    assert built.embedding is not None
    # A step reads one row of the embedding table, and every other weight whole.
    read = jquant.weight_bytes(built) - jquant.weight_bytes(built.embedding)
    with turn.quiet():
        return {"tokens_per_second": tokens / timing.seconds(generate), "bytes": read}


def _own() -> BackendName:
    return kernels.resolve_backend("auto")
