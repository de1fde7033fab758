"""Checkpoints that the real tools wrote."""

import shutil

import numpy as np
import pytest

import jquant
from jquant.checkpoints.tensors import open_safetensors
from jquant.nn.layer import layers
from jquant.nn.weights import parts_of
from jquant.nn.wiring import smoothing_factors
from jquant_kernels.samples import relative_error
from tests.checkpoints.harness import as_floats, assert_same_values, fingerprint, read_tensors, rewritten

pytestmark = pytest.mark.shared

EXACT = (
    *("base_llama", "base_opt", "ct_w4a16_actorder", "ct_w4a16_asym", "quark_int4_channel"),
    *("quanto_qfloat8", "quanto_qint2", "quanto_qint4", "quanto_qint8", "quark_uint4_order", "quark_uint4_reorder"),
)
# The tool itself computed, or rounded its weights, in 16 bits.
FLOAT16 = ("awq_gemm", "awq_gemv", *(f"gptq_{n}" for n in ("2bit", "3bit", "4bit", "4bit_actorder", "4bit_v2", "8bit")))
BFLOAT16 = ("ct_w4a16", "bnb_nf4", "bnb_nf4_double")
ROUNDED = (
    *("ct_fp8", "ct_fp8_block", "ct_w8a8", "quanto_w8a8", "quanto_w8a8_opt"),
    *("quark_fp8", "quark_fp8_kv", "quark_int8_w8a8", "quark_mxfp4"),
)
ALL = (*EXACT, *FLOAT16, *BFLOAT16, *ROUNDED)


@pytest.fixture
def folder(shared, name):
    return shared / "checkpoints" / name


@pytest.fixture
def expected(folder):
    return read_tensors(folder / "expected.safetensors")


def test_no_folder_is_left_out(shared):
    assert {path.parent.name for path in (shared / "checkpoints").glob("*/config.json")} == set(ALL)


@pytest.mark.parametrize("name", ALL)
def test_logits_on_the_reference_backend(name, folder, expected):
    model = jquant.load(folder, backend="reference")
    logits = np.asarray(model(expected["input_ids"]).logits)
    if name in ROUNDED:
        # One flipped rounding moves a token visibly.
        assert np.median(np.abs(logits - expected["logits"])) < 1e-5
        assert np.median(np.abs(expected["logits_dequantized"] - expected["logits"])) > 1e-3
        return
    tolerance = 1e-2 if name in FLOAT16 else 5e-2 if name in BFLOAT16 else 1e-4
    assert np.abs(logits - expected["logits"]).max() < tolerance
    has_exact_weights = name in ("awq_gemm", "bnb_nf4", "bnb_nf4_double")
    assert np.abs(logits - expected["logits_dequantized"]).max() < (1e-4 if has_exact_weights else tolerance)


@pytest.mark.parametrize("name", ALL)
def test_the_default_backend_runs_them_packed_and_saves_them_unchanged(name, folder, expected, tmp_path):
    model = jquant.load(folder)
    assert relative_error(model(expected["input_ids"]).logits, expected["logits"]) < 0.03
    jquant.save(model, tmp_path)
    assert fingerprint(jquant.load(tmp_path, backend="reference")) == fingerprint(model)
    if name.startswith("base"):
        return
    dense = {path for path, layer in layers(model) if layer.role == "dense"}
    reports = [report for report in jquant.inspect(model) if report.path in dense]
    assert all(choice.kernel != "xla" for report in reports for choice in report.kernels)
    tensors = open_safetensors(folder / "model.safetensors")
    in_file = sum(tensor.read().nbytes for key, tensor in tensors.items() if "_proj." in key or ".fc" in key)
    assert sum(report.bytes for report in reports) <= (1.35 if name == "gptq_3bit" else 1.15) * in_file


@pytest.mark.parametrize("name", ROUNDED)
def test_weights_without_the_rounding_of_activations(folder, expected):
    model = jquant.load(folder, backend="reference")
    for _, layer in layers(model):
        layer.assign(as_floats(layer.export()[0]), backend="reference")
    assert np.abs(model(expected["input_ids"]).logits - expected["logits_dequantized"]).max() < 1e-4


@pytest.mark.parametrize("name", ["gptq_4bit_actorder", "ct_w4a16_actorder", "quark_fp8_kv", "quanto_w8a8"])
def test_projections_of_one_input_share_a_matmul(folder):
    model = jquant.load(folder, backend="reference")
    assert {len(parts_of(layer.stored_weight())) for _, layer in layers(model)} == {1}


@pytest.mark.parametrize("name", ["ct_fp8_block"])
def test_fine_grained_fp8_holds_the_same_weights(folder, tmp_path):
    def rename(tensors):
        tensors.update({f"{key}_inv": tensors.pop(key) for key in list(tensors) if key.endswith("weight_scale")})

    shutil.copytree(
        folder, tmp_path / "copy", ignore=shutil.ignore_patterns("expected*"), copy_function=shutil.copyfile
    )
    config = {"quant_method": "fp8", "weight_block_size": [64, 64], "activation_scheme": "dynamic"}
    model = jquant.load(rewritten(tmp_path / "copy", rename, quantization_config=config), backend="reference")
    assert_same_values(model, jquant.load(folder, backend="reference"))


def test_smoothing_factors_are_those_of_ctranslate2(shared):
    vectors = shared / "checkpoints" / "layer_vectors"
    inputs, theirs = (read_tensors(vectors / f"{name}.safetensors") for name in ("inputs", "ctranslate2"))
    factors = smoothing_factors(np.abs(inputs["x"]).reshape(-1, 64).max(0), np.abs(inputs["weight"]).max(0))
    np.testing.assert_allclose(inputs["weight"] * factors, theirs["smooth.weight"], rtol=1e-6)
