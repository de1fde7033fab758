import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jquant
from jquant.errors import InputError, SchemeError
from jquant.nn.layer import layers
from jquant.nn.weights import parts_of
from jquant.quantization import AWQ, SCHEMES, Extremes, Scheme, SmoothQuant, peers
from jquant.quantization.calibration.batches import flows
from jquant.quantization.calibration.moments import Stream, Wanted, advance, gather
from jquant.quantization.calibration.probing import probe
from jquant.quantization.calibration.steps import steps
from jquant_kernels.samples import relative_error
from tests import tiny
from tests.families.cases import FAMILIES
from tests.quantization.test_quantize import assert_same_leaves

IDS = tiny.token_ids(16, 32)
INT4 = SCHEMES["int4"].with_float_activations().dense
BODY = Scheme(dense=INT4)
PLAIN = Scheme(dense=dataclasses.replace(INT4, ranges=Extremes()), gptq=None)


def mlp():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(40, 40, rngs=rngs), nnx.Linear(40, 40, rngs=rngs))


def correlated(seed=0):
    mixing = np.random.default_rng(9).standard_normal((40, 40)) * 0.85 ** np.arange(40)[:, None]
    return (np.random.default_rng(seed).standard_normal((1024, 40)) @ mixing).astype(np.float32)


@functools.cache
def with_outliers(family="llama"):
    """A model in which a few outputs of each norm are 20 times the rest, as in trained ones."""
    source = FAMILIES[family].build()
    for module in source.modules():
        if type(module).__name__.endswith(("LayerNorm", "RMSNorm")):
            module.weight[3::32] *= 20
            module.weight /= 5
    return jquant.load(tiny.save(source))


def error(model, scheme, calibration=None, **inputs):
    inputs = inputs or {"input_ids": IDS}
    small = jquant.quantize(model, scheme, calibration=calibration)
    return relative_error(small(**inputs).logits, model(**inputs).logits)


def test_gptq_beats_weighted_rounding_on_inputs_that_it_has_not_seen():
    model, unseen = mlp(), correlated(1)
    small, plain = (
        jquant.quantize(model, s, calibration=correlated()) for s in (BODY, dataclasses.replace(BODY, gptq=None))
    )
    assert relative_error(small(unseen), model(unseen)) < 0.6 * relative_error(plain(unseen), model(unseen))
    assert small.layers[0].export()[0].order is None


def test_a_layer_makes_up_for_the_error_of_the_one_before():
    model, x = mlp(), correlated()
    fine = dataclasses.replace(INT4, format=jquant.QFormat(bits=8), table=None)
    coarse = dataclasses.replace(fine, format=jquant.QFormat(bits=2), ranges=Extremes())
    scheme = Scheme(dense=coarse)
    corrected, left = (jquant.quantize(model, scheme.with_rules({"layers.1": r}), calibration=x) for r in (fine, None))
    assert relative_error(corrected(x), model(x)) < 0.7 * relative_error(left(x), model(x))


@pytest.mark.parametrize("seed", range(5))
def test_dead_channels_and_too_few_tokens_do_no_worse_than_plain_rounding(seed):
    model, x = mlp(), correlated(seed)
    x[:, seed], x[2 + 7 * seed :] = 0, 0
    small, plain = jquant.quantize(model, BODY, calibration=x), jquant.quantize(model, PLAIN)
    assert relative_error(small(x), model(x)) < relative_error(plain(x), model(x))
    assert relative_error(small(correlated(9)), model(correlated(9))) < 0.25


def test_silent_data_gives_the_weights_of_no_data():
    model = mlp()
    assert_same_leaves(jquant.quantize(model, BODY, calibration=0 * correlated()), jquant.quantize(model, BODY))


def test_data_or_weights_that_are_not_finite_are_named():
    model = mlp()
    with pytest.raises(InputError, match=r"gives layers\.0 NaN"):
        jquant.quantize(model, BODY, calibration=np.nan * correlated())
    model.layers[1].kernel[0, 0] = jnp.inf
    with pytest.raises(SchemeError, match=r"layers\.1 holds NaN or infinite"):
        jquant.quantize(model, BODY, calibration=correlated())


def test_made_up_tokens_find_the_large_inputs():
    model = with_outliers()
    own = dict(layers(model))
    importance = probe(model, lambda path: own[path].export(), 128)
    for path in ("decoder.blocks.0.attention.qkv", "decoder.blocks.0.feed_forward.up", "head.output"):
        assert set(np.argsort(importance[path])[-2:]) == {3, 35}
    assert error(model, BODY) < 0.7 * error(model, PLAIN)


def test_calibration_beats_no_data_and_leaves_the_model_as_it_was():
    model = with_outliers()
    before = jax.tree.map(np.array, jax.tree.leaves(model))
    assert error(model, BODY, tiny.token_ids(16, 32, seed=1)) < 0.9 * error(model, BODY)
    assert_same_leaves(model, before)


def test_like_blocks_share_their_programs(caplog):
    jquant.quantize(with_outliers(), BODY, calibration=IDS)
    deeper = jquant.load(tiny.save(FAMILIES["llama"].switched(num_hidden_layers=3).build()))
    with jax.log_compiles():
        jquant.quantize(deeper, BODY, calibration=IDS)
        jax.jit(lambda x: x)(1)
    assert [message.split()[1] for message in caplog.messages if message.startswith("Compiling")] == ["jit(<lambda>)"]


@pytest.mark.parametrize("method", [SmoothQuant(), AWQ()], ids=repr)
def test_smoothing_keeps_the_function_and_lowers_the_error(method):
    model = with_outliers()
    rough = Scheme(dense=SCHEMES["w8a8"].dense, gptq=None) if method != AWQ() else PLAIN
    assert error(model, dataclasses.replace(rough, smoothing=method), IDS) < 0.7 * error(model, rough)


@pytest.mark.slow
def test_padding_is_left_out_wherever_it_stands():
    model, mask = with_outliers(), np.arange(32) < np.arange(10, 26)[:, None]
    right = {"input_ids": IDS, "attention_mask": mask}
    shifts = zip(np.where(mask, IDS, 7), mask.sum(1), strict=True)
    left = {"input_ids": [np.roll(row, -count) for row, count in shifts], "attention_mask": mask[:, ::-1]}
    scheme = peers.quanto("int8", "int8")
    first, second = (jquant.quantize(model, scheme, calibration=[batch]) for batch in (left, right))
    assert_same_leaves(first, second)
    exact = np.abs(model.decoder.blocks[0].attention_norm(model.embedding(IDS))[mask]).max()
    scale = first.decoder.blocks[0].attention.qkv.export()[0].parts[0].inputs.scale
    assert scale * 127 == pytest.approx(exact, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "float8"])
def test_static_scales_cover_inputs_outputs_and_norms_and_are_saved(activations, tmp_path):
    model = jquant.load(tiny.save(FAMILIES["gpt2"].build()))
    small = jquant.quantize(model, peers.quanto("int8", activations), calibration=IDS)
    block = small.decoder.blocks[0]
    (norm,), (qkv,) = (parts_of(layer.export()[0]) for layer in (block.attention_norm, block.attention.qkv))
    np.testing.assert_array_equal(norm.outputs.scale, qkv.inputs.scale.repeat(64))
    assert len(np.unique(qkv.outputs.scale)) == 3
    assert relative_error(small(IDS).logits, model(IDS).logits) < {"int8": 0.06, "float8": 0.15}[activations]
    jquant.save(small, tmp_path / "saved")
    np.testing.assert_array_equal(jquant.load(tmp_path / "saved")(IDS).logits, small(IDS).logits)


def family_inputs(family):
    random = np.random.default_rng(0)
    return {
        "whisper": {"input_features": random.standard_normal((16, 16, 24), np.float32), "decoder_input_ids": IDS},
        "wav2vec2": {"input_values": random.standard_normal((16, 400), np.float32)},
        "t5": {
            "input_ids": IDS,
            "attention_mask": np.arange(32) < np.arange(17, 33)[:, None],
            "decoder_input_ids": IDS,
        },
    }.get(family, {"input_ids": IDS})


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "t5", "mixtral", "whisper", "wav2vec2"])
def test_encoders_encoder_decoders_and_experts_gain_too(family):
    model, inputs = with_outliers(family), family_inputs(family)
    assert error(model, BODY, [inputs], **inputs) < 0.75 * error(model, PLAIN, **inputs)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("wiki.txt", "is a str"),
        (["some text"], "no array of numbers"),
        ([], "empty"),
        (IDS[0], r"expected \[batch, length\]"),
        (IDS + 1000, "outside the vocabulary"),
        ([{"input_ids": IDS, "labels": IDS}], "labels"),
        ([{"input_ids": [[3, 4], [5]]}], "differ in length"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        jquant.quantize(with_outliers(), "int4", calibration=data)


def test_smoothing_needs_norms_to_fold_into():
    with pytest.raises(SchemeError, match="needs pre-norm blocks"):
        jquant.quantize(mlp(), "w8a8-smooth", calibration=correlated())


def test_a_layer_inside_a_transform_is_refused():
    class Saver(nnx.Module):
        def __init__(self):
            self.inner = mlp()

        def __call__(self, x):
            return jax.checkpoint(lambda x: self.inner(x))(x)

    with pytest.raises(SchemeError, match=r"inputs of inner\.layers\.0.*inside a JAX transform"):
        jquant.quantize(Saver(), BODY, calibration=correlated())


def test_a_batch_that_a_foreign_model_does_not_take_is_refused():
    with pytest.raises(InputError, match=r"cannot be called.*'x'"):
        jquant.quantize(nnx.Linear(40, 40, rngs=nnx.Rngs(0)), BODY, calibration={"x": correlated()})


def test_the_first_token_counts_half_as_much_as_its_whole_sequence():
    model, lengths = with_outliers(), np.arange(17, 33)
    mask = np.arange(32) < lengths[:, None]
    front, stage = itertools.islice(steps(model), 2)
    batches = advance(front.run, Stream(front.module, flows(model, [(IDS, mask)])))
    found = gather(stage.run, "attention.qkv", Wanted(gram=True, stresses_first=True), Stream(stage.module, batches))
    x, weights = np.asarray(model.decoder.blocks[0].attention_norm(model.embedding(IDS))), mask.astype(float)
    weights[:, 0] = lengths / 2
    assert relative_error(found.gram, np.einsum("bt,bti,btj->ij", weights, x, x)) < 1e-5
    np.testing.assert_allclose(found.peak, np.abs(x[mask]).max(0), rtol=1e-5)
