"""Saving and loading again."""

import dataclasses
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jquant
import jquant_kernels
from jquant import specs
from jquant.checkpoints.saved import spec_json
from jquant.checkpoints.staging import staged
from jquant.errors import CheckpointError, SaveError, SchemeError, UnsupportedModelError
from jquant.nn.layer import layers
from jquant.quantization import AWQ, SCHEMES, SmoothQuant
from jquant_kernels import QFormat
from jquant_kernels.samples import random_weight, relative_error
from tests import tiny
from tests.checkpoints.harness import fingerprint, quantized, quantized_llama, read_tensors, small_llama
from tests.checkpoints.packers import PACKERS
from tests.families.cases import FAMILIES
from tests.families.harness import family

VERSION_1, VERSION_2 = (Path(__file__).with_name(name) for name in ("version1", "version2"))
_ALWAYS_RUN = ("t5", "mixtral", "whisper", "wav2vec2-bert", "int4")


def load(folder, **options):
    return jquant.load(folder, **{"backend": "reference"} | options)


def mostly_slow(names):
    return [pytest.param(name, marks=() if name in _ALWAYS_RUN else pytest.mark.slow) for name in names]


def contents(folder):
    """The files that a user sees, with their bytes."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path): (folder / path).read_bytes() for path in paths if not path.parts[0].startswith(".")}


def with_files(folder, **files):
    folder = tiny.edited(folder)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def assert_round_trip(model, folder, **options):
    jquant.save(model, folder, shard_bytes=20_000)
    assert fingerprint(load(folder, **options)) == fingerprint(model)


@pytest.mark.parametrize("name", PACKERS)
def test_imported_formats_come_back_bit_for_bit(name, tmp_path):
    assert_round_trip(load(quantized_llama(name)[0]), tmp_path)


@pytest.mark.parametrize("scheme", mostly_slow(SCHEMES))
def test_schemes_come_back_bit_for_bit(scheme, tmp_path):
    uses_data = SCHEMES[scheme].needs_calibration or isinstance(SCHEMES[scheme].smoothing, SmoothQuant | AWQ)
    calibration = tiny.token_ids(4, 16) if uses_data else None
    assert_round_trip(jquant.load(small_llama()[1], quantize=scheme, calibration=calibration), tmp_path)


@pytest.mark.parametrize("name", mostly_slow(FAMILIES))
def test_families_come_back_bit_for_bit(name, tmp_path):
    model = load(family(name)[1])
    assert_round_trip(model, tmp_path)
    again = load(tmp_path).origin
    assert dataclasses.replace(again, source=model.origin.source) == model.origin


@pytest.mark.parametrize("name", ["gptq4-ordered", "compressed-fp8"])
def test_experts_come_back_bit_for_bit(name, tmp_path):
    assert_round_trip(load(quantized(family("mixtral")[1], PACKERS[name])[0]), tmp_path)


@pytest.mark.parametrize(
    "format", [QFormat(bits=16, zero="point"), QFormat(bits=5, group_size=np.int64(8), group_axis="output")]
)
def test_rare_formats_come_back_bit_for_bit(format, tmp_path):
    model = load(small_llama()[1])
    model.embedding.assign(random_weight(model.embedding.weight_shape, format), backend="reference")
    assert_round_trip(model, tmp_path)


@pytest.mark.parametrize("backend", ["cpu", "gpu", "tpu"])
def test_every_backend_saves_the_same_bytes_and_loads_them(backend, tmp_path):
    folder = quantized_llama("gptq4-ordered")[0]
    plain, packed = load(folder), load(folder, backend=backend)
    assert_round_trip(plain, tmp_path / "plain", backend=backend)
    assert_round_trip(packed, tmp_path / "packed")
    assert contents(tmp_path / "plain") == contents(tmp_path / "packed")
    assert fingerprint(jquant.to(packed, backend="reference")) == fingerprint(plain)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_quantized_tied_table_is_saved_once(name, tmp_path):
    model = jquant.load(small_llama()[1] if name == "llama" else family(name)[1], quantize="int8")
    jquant.save(model, tmp_path)
    tensors = read_tensors(tmp_path / "jquant-00001.safetensors")
    assert [key for key, array in tensors.items() if array.shape == (131, 64)] == ["embedding.parts.0.codes"]
    ids = tiny.token_ids(1, 4)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    np.testing.assert_array_equal(jquant.load(tmp_path)(**inputs).logits, model(**inputs).logits)


def test_the_present_weights_are_saved(tmp_path):
    model = load(small_llama()[1])
    before = fingerprint(model)
    nnx.update(model, jax.tree.map(lambda leaf: np.asarray(leaf) + 1, nnx.state(model, nnx.Param)))
    assert_round_trip(model, tmp_path / "tuned")
    assert fingerprint(model) != before
    model.decoder.adapter = nnx.Param(np.ones(3))
    with pytest.raises(SaveError, match=r"decoder\.adapter"):
        jquant.save(model, tmp_path / "other")


def test_a_saved_float_model_can_be_quantized_once(tmp_path):
    jquant.save(load(small_llama()[1]), tmp_path / "float")
    model = load(tmp_path / "float", quantize="int8")
    assert fingerprint(model) == fingerprint(load(small_llama()[1], quantize="int8"))
    jquant.save(model, tmp_path / "int8")
    with pytest.raises(SchemeError, match="already quantized"):
        load(tmp_path / "int8", quantize="int8")
    exact = load(tmp_path / "int8", round_activations=False)
    assert {layer.activations for _, layer in layers(exact) if layer.is_quantized} == {"float"}


@pytest.mark.parametrize(("scheme", "rounds"), [("int8", True), ("int8", False), ("w8a8", False)])
def test_round_activations_also_governs_attention(scheme, rounds, monkeypatch):
    model = load(small_llama()[1], quantize=scheme, round_activations=rounds)
    seen, attend = set(), jquant_kernels.attention

    def spy(queries, cache, ends, options, **more):
        seen.add(options.may_round)
        return attend(queries, cache, ends, options, **more)

    monkeypatch.setattr(jquant_kernels, "attention", spy)
    # No other test has traced this shape.
    jax.eval_shape(model, np.ones((7, 13), np.int32))
    assert seen == {rounds}


def test_tokenizer_processor_and_modules_travel_along(tmp_path):
    modules = json.dumps([{"path": ""}, {"path": "1_Pooling"}])
    carried = {"tokenizer.json": "t", "source.spm": "s", "preprocessor_config.json": "p", "modules.json": modules}
    carried["1_Pooling/config.json"] = "c"
    source = with_files(small_llama()[1], **carried, **{"optimizer.pt": "x", "onnx/model.onnx": "x"})
    model = load(source)
    jquant.save(model, tmp_path / "first")
    shutil.rmtree(source)
    jquant.save(load(tmp_path / "first"), tmp_path / "second")
    files = contents(tmp_path / "second")
    assert files.keys() - carried.keys() == {
        "config.json",
        "generation_config.json",
        "jquant.json",
        "jquant-00001.safetensors",
    }
    assert {name: files[name].decode() for name in carried} == carried
    assert len({(tmp_path / "second" / name).stat().st_mode for name in files}) == 1
    with pytest.raises(SaveError, match="files_from"):
        jquant.save(model, tmp_path / "third")
    jquant.save(model, tmp_path / "third", files_from=False)


@pytest.fixture
def earlier(tmp_path):
    """A folder with a model in several shards and a file of the user's, and another model to replace it."""
    old = load(with_files(small_llama()[1], **{"vocab.txt": "old", "tokenizer.json": "old"}))
    new = load(with_files(quantized_llama("gptq2")[0], **{"tokenizer.json": "new"}))
    jquant.save(old, tmp_path / "model", shard_bytes=40_000)
    (tmp_path / "model" / "notes.txt").write_text("mine")
    return tmp_path / "model", new


def test_overwriting_is_on_request_and_replaces_only_our_files(earlier):
    folder, new = earlier
    before = contents(folder)
    with pytest.raises(SaveError, match="already holds"):
        jquant.save(new, folder)
    assert contents(folder) == before
    jquant.save(new, folder, overwrite=True)
    ours = {"config.json", "generation_config.json", "jquant.json", "jquant-00001.safetensors", "tokenizer.json"}
    assert {path.name for path in folder.iterdir()} == {*ours, "notes.txt"}
    jquant.save(load(folder), folder, overwrite=True)
    assert fingerprint(load(folder)) == fingerprint(new)


def test_a_checkpoint_of_another_tool_is_never_overwritten():
    folder = tiny.edited(small_llama()[1])
    before = contents(folder)
    with pytest.raises(SaveError, match=r"config\.json is in the way"):
        jquant.save(load(folder), folder, overwrite=True)
    assert contents(folder) == before


def test_a_kill_at_any_step_leaves_one_whole_model(earlier, tmp_path, monkeypatch):
    folder, new = earlier
    before, snapshots = contents(folder), []

    def after_snapshot(function):
        def run(*args, **options):
            snapshots.append(shutil.copytree(folder, tmp_path / f"killed{len(snapshots)}"))
            return function(*args, **options)

        return run

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, after_snapshot(getattr(os, name)))
        jquant.save(new, folder, overwrite=True)
    outcomes = []
    for snapshot in snapshots:
        load(snapshot)
        outcomes.append([before, contents(folder)].index(contents(snapshot)))
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 3 and outcomes.count(1) > 3
    jquant.save(new, snapshots[0], overwrite=True)
    assert sorted(os.listdir(snapshots[0])) == sorted(os.listdir(folder))  # noqa: PTH208


def test_a_full_disk_leaves_the_earlier_folder_whole(earlier, tmp_path):
    folder, new = earlier
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        for target in (folder, tmp_path / "new"):
            with pytest.raises(SaveError, match="cannot be written"):
                jquant.save(new, target, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before and len(list(folder.iterdir())) == len(before)
    assert not (tmp_path / "new").exists()


def test_a_folder_that_is_mixed_or_incomplete_does_not_load(tmp_path):
    model = load(small_llama()[1])
    jquant.save(model, tmp_path / "first")
    model.decoder.final_norm.assign(np.ones(64), backend="reference")
    jquant.save(model, tmp_path / "second")
    for damage, named in (
        (lambda copy: shutil.copy(tmp_path / "second" / "jquant-00001.safetensors", copy), "another save"),
        (lambda copy: (copy / "generation_config.json").unlink(), r"generation_config\.json .* missing"),
        (small_llama()[0].save_pretrained, r"both .* model\.safetensors"),
        (lambda copy: (copy / "adapter_config.json").write_text("{}"), "adapter"),
    ):
        damage(copy := tiny.edited(tmp_path / "first"))
        with pytest.raises(jquant.JQuantError, match=named):
            load(copy)


@pytest.mark.parametrize("options", [{"files_from": True}, {"files_from": VERSION_1}, {"shard_bytes": "1GB"}])
def test_unusable_options_are_errors(options, tmp_path):
    with pytest.raises(SaveError, match=next(iter(options))):
        jquant.save(load(small_llama()[1]), tmp_path, **options)


def test_two_writers_do_not_mix(earlier):
    folder, new = earlier
    with staged(folder), pytest.raises(SaveError, match="Another process"):
        jquant.save(new, folder, overwrite=True)


def test_a_folder_cannot_have_files_outside_it_deleted(earlier, tmp_path):
    folder, new = earlier
    (tmp_path / "outside").write_text("mine")
    (folder / "link").symlink_to(tmp_path)
    manifest = json.loads((folder / "jquant.json").read_text())
    for name in ("../outside", "link/outside"):
        (folder / "jquant.json").write_text(json.dumps(manifest | {"files": [*manifest["files"], name]}))
        with pytest.raises(jquant.JQuantError, match=r"outside (its folder|is in the way)"):
            jquant.save(new, folder, overwrite=True)
    assert (tmp_path / "outside").exists() and not (folder / ".jquant-staging").exists()


def attention(manifest):
    return manifest["spec"]["decoder"]["blocks"][0]["stages"][0]["branches"][0]["body"]


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        (lambda m: m.update(format_version=3, spec=None), UnsupportedModelError, "version 3.*upgrade"),
        (lambda m: m["spec"].update(dropout=0.1), CheckpointError, "'dropout'.*newer jquant"),
        (lambda m: m["spec"]["head"].update(type="Path"), CheckpointError, "'Path' for spec.head"),
        (lambda m: m["spec"]["vocabulary"].update(size=10**9), CheckpointError, "limit is"),
        (lambda m: m["spec"]["vocabulary"].update(size=41), CheckpointError, "config implies"),
        (lambda m: attention(m).update(num_kv_heads=3), CheckpointError, "3 key heads"),
        (lambda m: attention(m).update(num_kv_heads=0), CheckpointError, "damaged"),
        (lambda m: m["quantized"]["embedding"].update(sparse=True), CheckpointError, "sparse"),
        (lambda m: m["shards"].update({"jquant-00009.safetensors": ""}), CheckpointError, "00009.* is missing"),
        (lambda m: m["shards"].update({"../other.safetensors": ""}), CheckpointError, "outside its folder"),
    ],
)
def test_a_manifest_that_is_newer_or_damaged_is_an_error(change, error, named, tmp_path):
    shutil.copytree(VERSION_1 / "model", tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "jquant.json").read_text())
    change(manifest)
    (tmp_path / "jquant.json").write_text(json.dumps(manifest))
    with pytest.raises(error, match=named):
        load(tmp_path)


def test_each_version_opens_with_its_logits_and_without_transformers():
    """Both hold the same weights."""
    script = """
import json, sys, numpy, jquant
expected = json.load(open(sys.argv[1] + "/expected.json"))
for folder, activations in ((sys.argv[1] + "/model", "auto"), (sys.argv[2], "precise")):
    model = jquant.load(folder, backend="reference")
    numpy.testing.assert_allclose(model(numpy.array(expected["input_ids"])).logits, expected["logits"], atol=1e-4)
    assert model.embedding.activations == activations
assert not {"transformers", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, str(VERSION_1), str(VERSION_2)], check=True)


def test_every_name_in_version_1_still_means_something():
    """Add to specs and layers freely, but with defaults; a rename breaks files that people have saved."""
    for name, written in json.loads((VERSION_1 / "spec_fields.json").read_text()).items():
        fields = {field.name: field for field in dataclasses.fields(getattr(specs, name))}
        assert set(written) <= fields.keys(), name
        assert all(fields[added].default is not dataclasses.MISSING for added in fields.keys() - set(written)), name
    for name, saved in json.loads((VERSION_1 / "layer_paths.json").read_text()).items():
        model = jquant.Transformer(spec_json.from_json(saved["spec"]), dtype="float32", backend="reference")
        assert sorted(path for path, _ in layers(model)) == saved["paths"].split(), name


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [32, 128, None])
def test_ragged_widths_multiply_as_their_dequantized_weights_after_saving(group_size, tmp_path):
    sizes = {"hidden_size": 288, "intermediate_size": 4544, "num_hidden_layers": 1, "vocab_size": 50257}
    folder = tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | sizes, head_dim=144, tie_word_embeddings=True))
    recipe = jquant.Recipe(format=QFormat(bits=4, group_size=group_size), activations="float")
    jquant.convert(folder, tmp_path / "saved", quantize=jquant.Scheme(dense=recipe, embedding=recipe, head=recipe))
    model, exact = jquant.load(tmp_path / "saved"), jquant.load(folder)
    block, exact_block = model.decoder.blocks[0], exact.decoder.blocks[0]
    for layer, multiply, original in (
        (model.embedding, model.embedding.attend, exact.embedding),
        (block.attention.output, block.attention.output, exact_block.attention.output),
        (block.feed_forward.down, block.feed_forward.down, exact_block.feed_forward.down),
    ):
        weight = np.asarray(jquant.nn.dequantize(layer.stored_weight()))
        x = np.random.default_rng(0).standard_normal((3, weight.shape[1]), np.float32)
        assert layer.stored_weight().layout.backend == "cpu"
        assert relative_error(weight, original.export()[0]) < 0.15
        assert relative_error(multiply(x), x @ weight.T) < 1e-5
