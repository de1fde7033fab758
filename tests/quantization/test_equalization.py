"""Moving the size of large features into the weights that read them, without data."""

import dataclasses

import numpy as np
import pytest
import torch

import jquant
from jquant import QFormat, Recipe
from jquant.errors import SchemeError
from jquant.nn.layer import layers
from jquant.quantization import SCHEMES, Equalization, Extremes, Scheme
from jquant.quantization.calibration import guides
from jquant.quantization.rescaling import Rescaling
from jquant_kernels.samples import relative_error
from tests import tiny
from tests.families.cases import FAMILIES
from tests.quantization.test_calibration import IDS, error, family_inputs, with_outliers
from tests.quantization.test_quantize import assert_same_leaves
from tests.quantization.test_rounding import INT4, normal

BODY = dataclasses.replace(SCHEMES["int8"], embedding=None, head=None)
NEARLY_EXACT = Scheme(
    dense=Recipe(format=QFormat(bits=16), ranges=Extremes(), scale_dtype="float32"),
    smoothing=Equalization(power=0.5),
    gptq=None,
)


def rescaled_paths(model, scheme):
    own = dict(layers(model))
    found = guides(model, scheme, scheme.recipes(model), lambda path: own[path].export())
    return {path for path, guide in found.items() if any(part is not None for part in vars(guide.rescaling).values())}


def test_it_lowers_the_error_of_int8():
    model = with_outliers()
    assert error(model, BODY) < 0.6 * error(model, dataclasses.replace(BODY, smoothing=None))


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("opt", "gpt_neox", "gemma2", "t5"))]
)
def test_logits_and_hidden_states_stay_as_they_were(family):
    source, inputs = FAMILIES[family].build(), family_inputs(family) | {"output_hidden_states": True}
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
    assert found == {"decoder.blocks.0.attention_norm", "decoder.blocks.0.attention.qkv"}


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
