"""Whole quantized models for a GPU or TPU that is not there. They are built from specs, so no PyTorch is needed."""

import contextlib
import functools
import itertools
import math
import re
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
import jquant_kernels as kernels
from benchmarks.accelerator.weights import Llama, random_model
from jquant import specs
from jquant.nn.dense import Matrix
from jquant.nn.layer import layers
from jquant.quantization import resolve_scheme
from jquant_kernels.chaining import is_chained
from jquant_kernels.dispatch import calls, selection
from jquant_kernels.rowwise import FunctionName
from jquant_kernels.samples import random_weight
from tests.kernels.gpu import compiler
from tests.kernels.tpu.lowering import CHIPS, assert_lowers_within_vmem
from tests.sharding import accelerators
from tests.sharding.workers import on_eight_devices

PROMPT, CAPACITY = 128, 256


def gpt2():
    norm = specs.LayerNorm(epsilon=1e-5)
    attention = specs.SelfAttention(
        num_heads=12, num_kv_heads=12, head_dim=64, causal=True, qkv_bias=True, output_bias=True
    )
    feed_forward = specs.FeedForward(hidden=3072, activation="gelu_tanh", gated=False, bias=True)
    return specs.ModelSpec(
        vocabulary=specs.Vocabulary(size=50257, width=768),
        decoder=specs.StackSpec(
            width=768,
            frontend=specs.Tokens(positions=specs.LearnedPositions(size=1024)),
            blocks=(specs.pre_norm(norm, attention=attention, feed_forward=feed_forward),) * 2,
            final_norm=norm,
        ),
        head=specs.LanguageHead(tied=True),
    )


# Two blocks each of SmolLM2-135M and GPT-2.
SPECS = {
    "llama": Llama(width=576, hidden=1536, num_heads=9, num_kv_heads=3, num_layers=2, vocabulary=49152).spec,
    "gpt2": gpt2(),
}
MODELS = [(family, scheme) for family in SPECS for scheme in ("int8", "int4")]


@functools.cache
def abstract_model(family, scheme, backend):
    return jax.eval_shape(lambda: random_model(SPECS[family], resolve_scheme(scheme), backend))


def ids(count):
    return jax.ShapeDtypeStruct((1, count), jnp.int32)


def step(model, cache, ids):
    output = model(ids, past_key_values=cache, logits_to_keep=1)
    return output.logits, output.past_key_values


def generate(model, ids):
    return jquant.generate(model, ids, max_new_tokens=CAPACITY - PROMPT).sequences


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_the_shipped_schemes_get_pallas_kernels(backend, scheme):
    model = abstract_model("llama", scheme, backend)
    found = [call for call in selection.calls_of(generate, model, ids(PROMPT)) if not isinstance(call, calls.Append)]
    assert {type(call) for call in found} == {calls.Matmul, calls.Lookup, calls.Attention}
    for interpret in (False, True):
        with kernels.interpreted() if interpret else contextlib.nullcontext():
            in_xla = [call for call in found if selection.choose(call).kernel.name == selection.XLA]
        assert [(type(call), call.operands[0].shape[1]) for call in in_xla] == [(calls.Attention, PROMPT)]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scheme"), MODELS)
@pytest.mark.parametrize("chip", CHIPS)
def test_generation_lowers_within_vmem(chip, family, scheme):
    model = abstract_model(family, scheme, "tpu")
    lowered = assert_lowers_within_vmem(chip, generate, model, ids(PROMPT))
    names = [kernel.name for kernel in lowered]
    assert sum(name.startswith("jquant_matmul") for name in names) >= 7, names
    assert {"jquant_lookup", "jquant_attention"} < set(names)


def smallest_matrix(model):
    return min(math.prod(layer.weight_shape) for _, layer in layers(model) if isinstance(layer, Matrix))


def largest_result(executable):
    """The most weights that any array which the program writes could hold, as numbers or as packed 4-bit codes."""
    results = re.findall(r" = (.*?) (?:fusion|copy|custom-call)\(", executable.as_text().partition("\nENTRY")[2])
    arrays = re.findall(r"(\w+)\[([\d,]+)\]", " ".join(results))
    return max(math.prod(map(int, shape.split(","))) * {"u8": 2, "u32": 8}.get(dtype, 1) for dtype, shape in arrays)


def compiled_step(model, count):
    cache = jax.eval_shape(lambda model: model.init_cache(1, 64), model)
    # `compile_for` also dumps each kernel, which is slow. The tests of the kernels read those dumps.
    sharding = jax.sharding.SingleDeviceSharding(compiler.devices("sm_90")[0])
    shapes = jax.tree.map(lambda leaf: leaf.update(sharding=sharding), (model, cache, ids(count)))
    with compiler.targeting("sm_90"):
        return jax.jit(step).lower(*shapes).compile()


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("count", [1, 40], ids=["decode", "prefill"])
@pytest.mark.parametrize(("family", "scheme"), MODELS)
def test_a_step_compiles_for_hopper_without_copies_of_weights(family, scheme, count):
    model = abstract_model(family, scheme, "gpu")
    executable = compiled_step(model, count)
    # Four matmuls in each block, the lookup and the head; when decoding, each block's attention too.
    assert executable.as_text().count('custom_call_target="mosaic_gpu') == 10 + 2 * (count == 1)
    assert largest_result(executable) < smallest_matrix(model)
    # All temporaries together are less than the smallest matrix: packed when decoding, and in bfloat16 for a prompt.
    assert executable.memory_analysis().temp_size_in_bytes < smallest_matrix(model) * (0.5 if count == 1 else 2)


@pytest.mark.gpu_compiler
def test_a_long_prefill_uses_tensor_cores_without_spills():
    model = abstract_model("llama", "int4", "gpu")
    cache = jax.eval_shape(lambda model: model.init_cache(1, CAPACITY), model)
    found = compiler.compile_for("sm_90", step, model, cache, ids(CAPACITY)).kernels
    assert sum(code.uses_tensor_cores for code in found) == sum("matmul" in code.name for code in found) >= 4
    assert not any(code.spilled_bytes for code in found)


def chained_operands():
    size = Llama(width=1024, hidden=1536, num_heads=8, num_kv_heads=2, num_layers=2, vocabulary=512)
    model = jax.eval_shape(lambda: random_model(size.spec, resolve_scheme("int8"), "gpu"))
    return model, jax.eval_shape(lambda model: model.init_cache(1, CAPACITY), model), ids(1)


def test_only_a_chained_program_lets_kernels_start_early():
    plain, chained = (str(jit(step).trace(*chained_operands()).jaxpr) for jit in (jax.jit, kernels.chained_jit))
    assert "launch_dependents" in chained and "launch_dependents" not in plain


def test_a_program_is_chained_only_where_its_compiler_option_applies():
    probe = kernels.chained_jit(lambda x: x + is_chained())
    assert probe(0) == 1
    assert jax.jit(probe)(0) == jax.lax.fori_loop(0, 1, lambda _, x: probe(x), 0) == 0
    with jax.disable_jit():
        assert probe(0) == 0


@pytest.mark.parametrize("family", SPECS)
def test_a_chained_step_lowers_for_hopper(family):
    model = abstract_model(family, "int8", "gpu")
    operands = model, jax.eval_shape(lambda model: model.init_cache(1, CAPACITY), model), ids(1)
    text = kernels.chained_jit(step).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    assert all(f"jquant_{name}" in text for name in ("activate", "heads", "merge", "sum"))


@pytest.mark.gpu_compiler
def test_a_chain_runs_through_the_blocks_and_each_kernel_waits_for_its_inputs():
    jit = functools.partial(kernels.chained_jit, donate_argnums=1)
    program = compiler.compile_for("sm_90", step, *chained_operands(), jit=jit)
    launches = re.findall(r" (fusion|copy|custom-call)\(", program.executable.as_text().partition("\nENTRY")[2])
    runs = [len(list(run)) for is_ours, run in itertools.groupby(launches, "custom-call".__eq__) if is_ours]
    # XLA may put the cosines off until the first block needs them.
    assert max(runs) >= 20, launches
    for code in program.kernels:
        assert code.releases_next == code.waits_before_touching_memory == ("lookup" not in code.name), code.name
        assert not code.spilled_bytes, code.name


@pytest.mark.gpu_compiler
def test_every_activation_compiles_in_a_chain():
    def each(x):
        return [kernels.activate(x, kernels.Nonlinearity(name), backend="gpu") for name in names]

    names, x = typing.get_args(FunctionName), jax.ShapeDtypeStruct((2, 72), jnp.bfloat16)
    assert len(compiler.compile_for("sm_90", each, x, jit=kernels.chained_jit).kernels) == len(names)


@pytest.mark.gpu_compiler
def test_plain_xla_does_copy_the_weights():
    model = abstract_model("llama", "int4", "reference")
    assert largest_result(compiled_step(model, 40)) >= smallest_matrix(model)


@pytest.mark.gpu_compiler
@pytest.mark.parametrize("weights", ["int8", "int4", "ordered"])
def test_on_two_hoppers_a_block_has_two_all_reduces_and_gathers_no_weights(weights):
    found, kernel_count, _ = on_eight_devices(accelerators.compiled_for_two_hoppers, "model=2", weights)
    size, blocks = accelerators.MODEL, accelerators.MODEL.num_layers
    assert kernel_count == 5 * blocks + 2
    # One more sums the embedding's rows. What is gathered is one token's: its logits, and with an order its inputs.
    assert [count for _, count in found.pop("all-reduce")] == [size.width] * (2 * blocks + 1)
    inputs = [12 * size.head_dim, size.hidden] * blocks if weights == "ordered" else []
    assert sorted(count for _, count in found.pop("all-gather")) == sorted([size.vocabulary, *inputs])
    assert not found


@pytest.mark.gpu_compiler
def test_on_two_hoppers_fully_sharded_weights_are_gathered_packed():
    found, _, packed_bytes = on_eight_devices(accelerators.compiled_for_two_hoppers, "fsdp=2", "int4")
    gathered = sum(count * int(re.search(r"\d+", dtype)[0]) // 8 for dtype, count in found.pop("all-gather"))
    assert gathered == pytest.approx(packed_bytes, rel=0.01) and not found


@pytest.mark.slow
def test_generation_on_a_mesh_lowers_for_tpu():
    names, text = on_eight_devices(accelerators.lowered_for_tpus, "data=2,fsdp=2,model=2", "int4")
    assert sum(name.startswith("jquant_matmul") for name in names) >= 5, names
    assert {"jquant_lookup", "jquant_attention"} < set(names) and "stablehlo.all_reduce" in text


def test_adapters_train_around_frozen_weights():
    class Adapted(nnx.Module):
        def __init__(self):
            self.base = jquant.nn.Dense(64, 64)
            self.base.assign(random_weight((64, 64), jquant.QFormat(bits=4, group_size=32)), np.zeros(64))
            self.before = nnx.LoRA(64, 4, 64, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.base(x + self.before(x))

    def loss(model):
        return jnp.mean((model(x) - target) ** 2)

    @nnx.jit
    def train(model):
        value, gradients = nnx.value_and_grad(loss)(model)
        assert {path for path, _ in nnx.to_flat_state(gradients)} == {
            ("base", "bias"),
            ("before", "lora_a"),
            ("before", "lora_b"),
        }
        # The bias stays, so the loss can only fall through gradients that have crossed the quantized layer.
        nnx.update(model.before, jax.tree.map(lambda p, g: p - g / 20, nnx.state(model.before), gradients["before"]))
        return value

    x, target = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)
    model = Adapted()
    losses = [train(model) for _ in range(100)]
    assert losses[-1] < losses[0] / 10
