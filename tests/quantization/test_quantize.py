import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from jquant.errors import SchemeError
from jquant.nn.layer import layers
from jquant.quantization import SCHEMES, ByWidth, Scheme, peers, resolve_scheme
from jquant_kernels.samples import relative_error
from tests import tiny

IDS = tiny.token_ids(2, 9)


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(tiny.VOCABULARY, 64, rngs=rngs)
        self.hidden = nnx.List([nnx.Linear(64, 96, bias_init=nnx.initializers.normal(1), rngs=rngs)])
        self.back = jquant.nn.Dense(96, 64, use_bias=False, rngs=rngs)

    def __call__(self, ids):
        return self.embed.attend(self.back(jnp.tanh(self.hidden[0](self.embed(ids)))))


def assert_same_leaves(first, second):
    for left, right in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(left, right)


def test_any_nnx_model_is_quantized_and_left_as_it_was():
    model = Tagger(nnx.Rngs(0))
    expected, size = model(IDS), jquant.weight_bytes(model)
    small = jquant.quantize(model, "int8")
    assert 0 < relative_error(small(IDS), expected) < 0.02
    assert jquant.weight_bytes(small) < 0.35 * size
    assert type(model.hidden[0]) is nnx.Linear
    assert jquant.weight_bytes(model) == size
    np.testing.assert_array_equal(model(IDS), expected)
    small.hidden[0].bias[...] = 0
    np.testing.assert_array_equal(model(IDS), expected)


def test_gradients_reach_only_the_float_parameters():
    small = jquant.quantize(Tagger(nnx.Rngs(0)), "int4")
    gradients = nnx.to_flat_state(nnx.grad(lambda model: model(IDS).sum())(small))
    assert [path for path, _ in gradients] == [("hidden", 0, "bias")]
    assert jnp.abs(gradients[0][1][...]).min() > 0


def test_a_layer_that_is_used_twice_is_quantized_once():
    layer = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
    small = jquant.quantize(nnx.Sequential(layer, layer), "int8")
    assert small.layers[0] is small.layers[1]


def test_layers_that_share_a_weight_still_do():
    model = nnx.Sequential(*(nnx.Linear(64, 64, rngs=nnx.Rngs(seed)) for seed in range(2)))
    model.layers[1].kernel = model.layers[0].kernel
    small = jquant.quantize(model, "int8")
    assert small.layers[0].kernel is small.layers[1].kernel
    assert jquant.weight_bytes(jquant.to(small, backend="reference")) == jquant.weight_bytes(small)
    assert jquant.weight_bytes(small) == 64 * 64 * 8.5 / 8 + 2 * 64 * 4
    with pytest.raises(SchemeError, match="share their weight"):
        jquant.quantize(model, SCHEMES["int8"].with_rules({"layers.1": None}))


def test_a_bias_keeps_its_dtype_and_stays_shared():
    model = nnx.Sequential(*(nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(seed)) for seed in range(2)))
    model.layers[1].bias = model.layers[0].bias
    first, second = jquant.quantize(model, "int8").layers
    assert first.bias is second.bias
    assert first.bias.dtype == jnp.bfloat16


def test_bytes_before_and_after_are_logged(caplog):
    with caplog.at_level(logging.INFO, "jquant"):
        jquant.quantize(nnx.Linear(64, 32, use_bias=False, rngs=nnx.Rngs(0)), "int8")
    assert "8192 bytes before, 2176 after" in caplog.text


def test_flaxs_attention_is_quantized():
    model, x = (
        nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0)),
        jnp.sin(jnp.arange(640.0)).reshape(2, 5, 64),
    )
    small = jquant.quantize(model, "int8")
    assert jquant.weight_bytes(small) < 0.3 * jquant.weight_bytes(model)
    call = jax.jit(lambda model: model(x))
    assert relative_error(call(small), call(model)) < 0.02


def test_a_general_layer_contracts_any_axes():
    layer = nnx.LinearGeneral((8, 8), (2, 16), axis=(2, 0), bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))
    x = jnp.sin(jnp.arange(192.0)).reshape(8, 3, 8)
    assert 0 < relative_error(jquant.quantize(layer, "int8")(x), layer(x)) < 0.02


def test_a_bare_layer_is_quantized():
    layer, x = nnx.Linear(64, 32, rngs=nnx.Rngs(0)), jnp.linspace(-1, 1, 64)
    assert 0 < relative_error(jquant.quantize(layer, "int8")(x), layer(x)) < 0.02


def test_quantizing_in_memory_equals_quantizing_while_loading():
    _, folder = tiny.gpt2()
    loaded = jquant.load(folder, quantize="int4")
    assert_same_leaves(jquant.quantize(jquant.load(folder), "int4"), loaded)
    with pytest.raises(SchemeError, match="already quantized"):
        jquant.quantize(loaded, "int8")


@pytest.mark.parametrize("backend", ["gpu", "tpu", "reference"])
def test_repacking_keeps_every_weight(backend):
    model = jquant.load(tiny.llama()[1], quantize="int4", round_activations=False)
    moved = jquant.to(model, backend=backend)
    assert moved.decoder.blocks[0].attention.qkv.kernel.get_value().layout.backend == backend
    assert model.backend == "cpu"
    assert relative_error(moved(IDS).logits, model(IDS).logits) < 1e-5
    assert_same_leaves(jquant.to(moved, backend="cpu"), model)


def test_rules_override_roles_and_must_match():
    int4, folder = resolve_scheme("int4"), tiny.llama()[1]
    rules = (("*.0.attention.*", None), ("*.down", resolve_scheme("int8").dense))
    block = jquant.load(folder, quantize=dataclasses.replace(int4, rules=rules)).decoder.blocks[0]
    assert isinstance(block.attention.qkv.kernel, nnx.Param)
    assert block.feed_forward.up.stored_weight().format.bits == 4
    assert block.feed_forward.down.stored_weight().format.bits == 8
    with pytest.raises(SchemeError, match="'lm_haed' matches no layer"):
        jquant.load(folder, quantize=dataclasses.replace(int4, rules=(("lm_haed", None),)))


@pytest.mark.parametrize("scheme", ["int5", "", 4, True])
def test_an_unknown_scheme_lists_the_known_ones(scheme):
    with pytest.raises(SchemeError, match=r"Unknown quantization scheme.*int8, int4"):
        jquant.load(tiny.llama()[1], quantize=scheme)


@pytest.mark.parametrize("scheme", ["int2", "int4-awq", "w8a8-smooth", peers.quanto("int8", "int8")])
def test_a_scheme_that_needs_data_asks_for_it(scheme):
    with pytest.raises(SchemeError, match="Pass `calibration=`"):
        jquant.load(tiny.llama()[1], quantize=scheme)
    with pytest.raises(SchemeError, match="Pass `calibration=`"):
        jquant.quantize(Tagger(nnx.Rngs(0)), scheme)


@pytest.mark.parametrize("changes", [{"dense": "int8"}, {"rules": ("*", None)}, {"smoothing": "awq"}, {"gptq": True}])
def test_a_scheme_that_makes_no_sense_is_refused(changes):
    with pytest.raises(SchemeError, match=next(iter(changes))):
        dataclasses.replace(Scheme(dense=None), **changes)


@pytest.mark.parametrize(("width", "head_bits"), [(512, 6.5625), (576, 8.5)])
@pytest.mark.parametrize("tied", [True, False])
def test_int4_is_no_larger_than_q4_0(width, head_bits, tied):
    sizes = {"hidden_size": width, "intermediate_size": 64, "head_dim": 16, "vocab_size": 1024}
    model = jquant.load(tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | sizes, tie_word_embeddings=tied)))
    recipes, bits, peer_bits = SCHEMES["int4"].recipes(model), 0, 0
    for path, layer in layers(model):
        if path in recipes:
            bits += 8 * jquant.quantize_array(layer.export()[0], recipes[path]).nbytes
            peer_bits += np.prod(layer.weight_shape) * (head_bits if layer.role == "head" else 4.5)
        else:
            assert len(layer.weight_shape) == 1
    assert 0.95 * peer_bits < bits <= peer_bits


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
def test_every_short_name_is_packed_for_the_kernels_of(backend):
    recipes = set()
    for scheme in SCHEMES.values():
        scheme.map(lambda recipe: recipes.add(recipe) or recipe)
    for recipe in recipes:
        assert recipe.inputs is None and all(value in range(-127, 128) for value in recipe.table or ())
        weight = jquant.quantize_array(np.ones((64, 128), np.float32), recipe)
        assert jquant.nn.pack(weight, backend).layout.backend == backend, recipe


@pytest.mark.parametrize("changes", [{"multiple": 0}, {"then": None}, {"otherwise": "int8"}])
def test_a_choice_by_width_is_checked(changes):
    with pytest.raises(SchemeError, match="ByWidth needs"):
        ByWidth(**vars(SCHEMES["int4"].head) | changes)


def test_a_bias_that_is_not_finite_is_named():
    model = Tagger(nnx.Rngs(0))
    model.hidden[0].bias[3] = jnp.nan
    with pytest.raises(SchemeError, match=r"hidden\.0 holds NaN"):
        jquant.quantize(model, "int8")
