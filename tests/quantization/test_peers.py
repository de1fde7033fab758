"""Other tools' configs, and their arithmetic against what they computed."""

import numpy as np
import pytest
import transformers
from flax import nnx
from safetensors.numpy import load_file

import jquant
from jquant.errors import SchemeError
from jquant.nn import Dense, Embed, dequantize
from jquant.nn.layer import layers
from jquant.nn.weights import parts_of
from jquant.quantization import peers, resolve_scheme
from jquant_kernels.bits import unpack_bits
from jquant_kernels.reference import code_values
from tests import tiny


def deepspeed_config(*keys, **entry):
    entry = {"num_bits": 4, "group_size": 16, "group_dim": 1, "symmetric": False} | entry
    return {"weight_quantization": {"post_init_quant": dict.fromkeys(keys, entry)}}


def formats(model):
    return {path: str(layer.stored_weight().format) for path, layer in layers(model) if layer.is_quantized}


def stored(layer):
    return parts_of(layer.export()[0])[0].weight


@pytest.fixture(scope="module")
def vectors(shared):
    return {path.stem: load_file(path) for path in (shared / "checkpoints/layer_vectors").glob("*.safetensors")}


@pytest.fixture
def model(vectors):
    inputs, model = vectors["inputs"], nnx.Dict(fc=Dense(64, 48), table=Embed(48, 64))
    model.fc.assign(inputs["weight"], inputs["bias"])
    model.table.assign(inputs["weight"])
    return model


@pytest.mark.shared
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("axis", [0, 1])
def test_deepspeed(vectors, model, bits, axis):
    small = jquant.quantize(model, deepspeed_config("fc", "table", num_bits=bits, group_dim=axis))
    expected = {name: vectors["deepspeed"][f"f32_bits{bits}_dim{axis}.{name}"] for name in ("dequantized", "y")}
    np.testing.assert_allclose(small.table(np.arange(48)), expected["dequantized"], atol=1e-6)
    np.testing.assert_allclose(small.fc(vectors["inputs"]["x"]), expected["y"], atol=1e-5)


@pytest.mark.shared
@pytest.mark.parametrize("bits", [4, 8])
def test_deepspeed_in_float16_stores_the_same_codes_scales_and_minima(vectors, model, bits):
    model.table.assign(vectors["inputs"]["weight"].astype(np.float16))
    table = stored(jquant.quantize(model, deepspeed_config("table", num_bits=bits, group_dim=0)).table)
    flat, expected = (vectors["deepspeed"][f"f16_bits{bits}_dim0.{name}"] for name in ("flat", "dequantized"))
    codes, gains, minima = unpack_bits(table.codes, bits, 64), (1 / table.scale).astype(np.float16), -table.zero
    packed = codes if bits == 8 else codes[:, ::2] << 4 | codes[:, 1::2]
    assert packed.tobytes() + gains.tobytes() + minima.astype(np.float16).tobytes() == flat.tobytes()
    # DeepSpeed decodes with two more roundings to float16, and the kernels with none.
    np.testing.assert_allclose(dequantize(table), expected, rtol=0, atol=1.5 * np.spacing(np.abs(expected).max()))


def test_deepspeed_in_float16_survives_the_groups_that_overflow_it():
    weight = (np.linspace(-1, 1, 16) * np.array([[0], [1e-6], [1e-3], [1], [6e4]])).astype(np.float16)
    recipe = resolve_scheme(deepspeed_config("fc", num_bits=8)).rules[0][1]
    errors = np.abs(dequantize(jquant.quantize_array(weight, recipe)) - weight.astype(np.float32))
    assert (errors.max(1) <= weight.max(1).astype(np.float32) / 127).all()


@pytest.mark.shared
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_ctranslate2(vectors, model, dtype):
    weight, expected = stored(jquant.quantize(model, peers.ctranslate2(dtype)).fc), vectors["ctranslate2"]
    np.testing.assert_array_equal(code_values(weight), expected[f"{dtype}.weight"])
    np.testing.assert_allclose(1 / weight.scale[:, 0], expected[f"{dtype}.weight_scale"], rtol=1e-6)


@pytest.mark.shared
def test_onnxruntime(vectors, model):
    expected, x = vectors["onnxruntime"], vectors["inputs"]["x"]
    graph, eager = (jquant.quantize(model, peers.onnxruntime(path)) for path in ("onnx", "torch"))
    np.testing.assert_array_equal(code_values(stored(graph.fc)), expected["onnx.w_quantized"].T)
    np.testing.assert_array_equal(code_values(stored(graph.table)), expected["onnx.e_quantized"])
    np.testing.assert_array_equal(code_values(stored(eager.fc)), expected["torch.weight"])
    np.testing.assert_allclose(graph.table(np.arange(48)), expected["onnx.rows"], atol=1e-6)
    np.testing.assert_allclose(graph.fc(x), expected["onnx.y"], atol=1e-5)
    np.testing.assert_allclose(eager.fc(x), expected["torch.y"], atol=1e-5)


@pytest.mark.shared
@pytest.mark.parametrize("weights", ["int8", "int4", "int2", "float8"])
def test_a_quanto_config_gives_quantos_logits(shared, weights):
    expected = load_file(shared / f"checkpoints/quanto_q{weights}/expected.safetensors")
    model = jquant.load(shared / "checkpoints/base_llama", quantize=transformers.QuantoConfig(weights=weights))
    np.testing.assert_allclose(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4)


def test_a_quanto_config_skips_modules_by_their_names_in_the_checkpoint():
    config = transformers.QuantoConfig(weights="int4", modules_to_not_convert=["lm_head", "model.layers.0", "mlp"])
    assert formats(jquant.load(tiny.llama()[1], quantize=config)) == {
        "decoder.blocks.1.attention.qkv": "int4/g64/shift",
        "decoder.blocks.1.attention.output": "int4/g64/shift",
    }


@pytest.mark.parametrize(("width", "size"), [(128, 128), (192, 96), (320, 64), (160, 32), (384, 128), (200, None)])
def test_quantos_group_size(width, size):
    (recipe,) = peers.quanto("int4").recipes(Dense(width, 8)).values()
    assert recipe.format.group_size == size


def test_deepspeeds_keys_are_substrings_of_names_in_the_checkpoint():
    model = jquant.load(tiny.gpt2()[1], quantize=deepspeed_config("1.mlp.c_f", "lm_head", group_dim=0))
    assert formats(model) == dict.fromkeys(
        ["embedding", "decoder.blocks.1.feed_forward.up"], "int4/g16/along-output/shift"
    )


def test_projections_that_are_fused_share_a_recipe():
    with pytest.raises(SchemeError, match=r"q_proj.*fused into decoder\.blocks\.0\.attention\.qkv"):
        jquant.load(tiny.llama()[1], quantize=deepspeed_config("q_proj"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "neither a QuantoConfig"),
        ({"quant_method": "quanto", "weights": "int3"}, "'int8' or 'float8'"),
        ({"quant_method": "quanto", "weight": "int4"}, "key of the QuantoConfig is 'weight'"),
        (deepspeed_config(), "settings by module name"),
        (deepspeed_config("fc", num_bits=5), "4 or 8"),
        (deepspeed_config("fc", group_dim=-1), "0 or 1"),
        (deepspeed_config("fc", group_size=0), "positive"),
        (deepspeed_config("fc", groups=2), "nothing else"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(config, message):
    with pytest.raises(SchemeError, match=message):
        resolve_scheme(config)
