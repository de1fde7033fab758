"""Moving the size of large features into the weights that read them, without data."""

import dataclasses

import numpy as np
import pytest
import torch
from flax import nnx

import jquant
from jquant import QFormat, Recipe
from jquant.errors import SchemeError
from jquant.nn.dense import Dense
from jquant.nn.layer import layers
from jquant.nn.rounding import DynamicRounding, StaticRounding
from jquant.nn.weights import Composite, Part
from jquant.quantization import AWQ, SCHEMES, Equalization, Extremes, Scheme, SmoothQuant
from jquant.quantization.calibration import guides, probing
from jquant.quantization.calibration.probing import probe
from jquant.quantization.rescaling import Rescaling
from jquant_kernels.samples import relative_error
from tests import tiny
from tests.families.cases import FAMILIES
from tests.families.test_range import overflowing_t5
from tests.quantization.test_calibration import IDS, error, family_inputs, with_outliers
from tests.quantization.test_quantize import assert_same_leaves
from tests.quantization.test_rounding import INT4, normal

BODY = dataclasses.replace(SCHEMES["int8"], embedding=None, head=None)
NEARLY_EXACT = Scheme(
    dense=Recipe(format=QFormat(bits=16), ranges=Extremes(), scale_dtype="float32"),
    smoothing=Equalization(power=0.5),
    gptq=None,
)
ATTENTION = {"decoder.blocks.0.attention_norm", "decoder.blocks.0.attention.qkv"}
WIRINGS = ("opt", "gpt_neox", "gptj", "falcon", "bloom", "mpt", "phi3", "qwen3", "gemma2", "mixtral", "t5", "mbart")


def rescaled_paths(model, scheme):
    own = dict(layers(model))
    found = guides(model, scheme, scheme.recipes(model), lambda path: own[path].export())
    return {path for path, guide in found.items() if any(part is not None for part in vars(guide.rescaling).values())}


def changed_block():
    model = nnx.clone(with_outliers())
    return model, model.decoder.blocks[0]


class Adapted(Dense):
    def __call__(self, x):
        return super().__call__(x) + x[..., 3:4]


def test_it_lowers_the_error_of_int8():
    """Its gain is largest where whole blocks of inputs are rounded, which only some processors do by default."""
    model, ids = with_outliers(), tiny.token_ids(64, 15)
    in_blocks = BODY.map(lambda recipe: dataclasses.replace(recipe, inputs=DynamicRounding(grid="int8", group_size=32)))
    (blocks, plain_blocks), (default, plain_default) = (
        [error(model, each, input_ids=ids) for each in (scheme, dataclasses.replace(scheme, smoothing=None))]
        for scheme in (in_blocks, BODY)
    )
    assert max(blocks, default) < 0.6 * plain_blocks
    assert default < plain_default


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in WIRINGS)])
def test_logits_and_hidden_states_stay_as_they_were(family):
    source, inputs = FAMILIES[family].build(), family_inputs(family) | {"output_hidden_states": True}
    if source.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    for name, parameter in source.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    folder = tiny.save(source)
    model, small = jquant.load(folder), jquant.load(folder, quantize=NEARLY_EXACT)
    assert_same_leaves(small, jquant.quantize(model, NEARLY_EXACT))
    pairs = zip(layers(model), layers(small), strict=True)
    assert any(not new.is_quantized and (old.export()[0] != new.export()[0]).any() for (_, old), (_, new) in pairs)
    expected, found = (
        (each.logits, *(each.hidden_states or each.decoder_hidden_states))
        for each in (model(**inputs), small(**inputs))
    )
    assert max(map(relative_error, found, expected)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "w8a8", "int4"])
def test_converting_gives_the_loaded_weights_even_where_float16_overflows(scheme, tmp_path):
    folder, inputs, _ = overflowing_t5()
    jquant.convert(folder, tmp_path, quantize=scheme)
    model = jquant.load(folder, quantize=scheme, dtype="float16")
    assert_same_leaves(model, jquant.load(tmp_path, dtype="float16"))
    assert np.isfinite(model(**inputs).logits).all()


@pytest.mark.slow
def test_calibration_equalizes_each_layer_once():
    model = with_outliers()
    assert error(model, NEARLY_EXACT, IDS) < 1e-3
    norms = (
        jquant.quantize(model, NEARLY_EXACT, calibration=data).decoder.blocks[0].feed_forward_norm
        for data in (IDS, None)
    )
    assert_same_leaves(*norms)


def test_matrices_that_stay_float_are_left_as_they_are():
    found = rescaled_paths(with_outliers(), BODY.with_rules({"*.feed_forward.up": None}))
    assert found == ATTENTION


@pytest.mark.parametrize(
    "changes", [{"ranges": Extremes(per_tensor=True)}, {"format": QFormat(bits=8, group_size=32, group_axis="output")}]
)
def test_rows_that_share_a_scale_do_not_shrink(changes):
    scheme = BODY.with_rules({"*.feed_forward.up": dataclasses.replace(BODY.dense, **changes)})
    found = rescaled_paths(with_outliers(), scheme)
    assert found == ATTENTION | {"decoder.blocks.0.feed_forward_norm", "decoder.blocks.0.feed_forward.up"}


def test_a_norm_whose_output_is_on_a_grid_is_left_as_it_is():
    model, block = changed_block()
    grid = StaticRounding(grid="int8", scale=np.ones(64, np.float32))
    block.attention_norm.assign(Composite((Part(block.attention_norm.export()[0], outputs=grid),)))
    assert not rescaled_paths(model, BODY) & ATTENTION


def test_a_model_with_a_wrapped_layer_is_rounded_as_it_is():
    model, block = changed_block()
    block.attention.qkv = nnx.LoRA(64, 2, 128, base_module=block.attention.qkv, rngs=nnx.Rngs(0))
    assert_same_leaves(
        *(jquant.quantize(model, dataclasses.replace(BODY, smoothing=s)) for s in (BODY.smoothing, None))
    )
    with pytest.raises(SchemeError, match=r"attention\.qkv is wrapped"):
        jquant.quantize(model, BODY, calibration=IDS)


def test_a_subclass_may_read_its_input_elsewhere():
    model, block = changed_block()
    block.attention.qkv.__class__ = Adapted
    assert not rescaled_paths(model, BODY)


def test_a_weight_that_blocks_share_is_not_rescaled():
    model = jquant.load(tiny.llama()[1])
    first, second = model.decoder.blocks
    second.feed_forward.up.kernel = first.feed_forward.up.kernel
    assert rescaled_paths(model, BODY) == ATTENTION | {path.replace(".0.", ".1.") for path in ATTENTION}


def test_the_pass_reads_a_quantized_table_and_no_head():
    model = with_outliers()
    found = []
    for each in (model, jquant.quantize(model, Scheme(dense=None, embedding=BODY.dense))):
        own = {path: layer for path, layer in layers(each) if path != "head.output"}
        found.append(probe(each, lambda path, own=own: own[path].export(), 32)["head.output"])
    assert 0 < relative_error(*found) < 0.02


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bart", "t5"))])
def test_the_pass_sees_what_the_whole_model_would(family, monkeypatch):
    model, ids = with_outliers(family), tiny.token_ids(1, 32)
    monkeypatch.setattr(probing, "_made_up_tokens", lambda *_: ids)
    own, behind = dict(layers(model)), np.insert(ids[:, :-1], 0, model.spec.decoder_start_id or 0, axis=1)
    squares = probe(model, lambda path: own[path].export(), 32)
    hidden = model(ids, **({"decoder_input_ids": behind} if model.encoder else {})).last_hidden_state
    (head,) = (path for path, layer in own.items() if layer.role == "head")
    assert relative_error(squares[head], np.square(hidden[0] * model.spec.head.input_scale).mean(0)) < 1e-4


@pytest.mark.parametrize("name", ["layers.0.input_layernorm", "layers.0.mlp.down_proj"])
def test_a_weight_that_is_not_finite_is_named_and_not_its_readers(name):
    source = FAMILIES["llama"].build()
    source.get_parameter(f"model.{name}.weight")[..., 0] = np.nan
    with pytest.raises(SchemeError, match=rf"{name}\.weight (or its bias )?holds NaN"):
        jquant.load(source, quantize="int8")


@pytest.mark.parametrize(("family", "scheme"), [("llama", "fp8"), ("llama", "int4-rtn"), ("bert", "int8")])
def test_no_weight_is_read_twice_for_nothing(family, scheme):
    model, scheme = with_outliers(family), SCHEMES[scheme]
    assert guides(model, scheme, scheme.recipes(model), pytest.fail) == {}


@pytest.mark.parametrize("rows", [70, pytest.param(9000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("recipe", [INT4, dataclasses.replace(BODY.dense, ranges=Extremes(per_tensor=True))])
def test_rescaling_while_rounding_is_like_rescaling_first(recipe, rows):
    weight = normal(rows, 77)
    rescaling = Rescaling(rows=np.exp(normal(rows, seed=1)), columns=np.exp(normal(77, seed=2)))
    expected = jquant.quantize_array(weight * rescaling.rows[:, None] * rescaling.columns, recipe)
    assert_same_leaves(jquant.quantize_array(weight, recipe, rescaling=rescaling), expected)


def test_a_power_that_would_invert_the_sizes_is_refused():
    with pytest.raises(SchemeError, match=r"from 0 to 0\.5"):
        Equalization(power=0.6)


@pytest.mark.parametrize("method", [SmoothQuant(), pytest.param(AWQ(), marks=pytest.mark.slow)])
def test_smoothing_with_data_keeps_a_model_whose_blocks_share_a_weight(method):
    model = jquant.load(tiny.llama()[1])
    first, second = model.decoder.blocks
    second.feed_forward.up.kernel = first.feed_forward.up.kernel
    smoothed = jquant.quantize(model, dataclasses.replace(NEARLY_EXACT, smoothing=method), calibration=IDS)
    assert relative_error(smoothed(IDS).logits, model(IDS).logits) < 1e-3
