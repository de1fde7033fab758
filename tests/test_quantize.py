import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from jquant.errors import SchemeError
from jquant.quantization import resolve_scheme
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
    assert [layer.kernel.get_value().format.bits for layer in (block.feed_forward.up, block.feed_forward.down)] == [
        4,
        8,
    ]
    with pytest.raises(SchemeError, match="'lm_head' matches no layer"):
        jquant.load(folder, quantize=dataclasses.replace(int4, rules=(("lm_head", None),)))


@pytest.mark.parametrize("scheme", ["int5", "", 4, True])
def test_an_unknown_scheme_lists_the_known_ones(scheme):
    with pytest.raises(SchemeError, match=r"Unknown quantization scheme.*int8, int4"):
        jquant.load(tiny.llama()[1], quantize=scheme)
