"""Whatever is wrong with a checkpoint, the answer is a model or a `JQuantError`, in little memory."""

import contextlib
import copy
import json
import random
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

import jquant
from jquant.checkpoints.shards import open_file
from jquant.errors import CheckpointError, ModelNotFoundError, SchemeError, UnsupportedModelError
from tests import tiny
from tests.checkpoints.harness import fingerprint, quantized_llama, small_llama
from tests.checkpoints.test_saving import VERSION_1
from tests.checkpoints.test_torch_files import awkward_tensors
from tests.families.cases import FAMILIES
from tests.families.harness import family

INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj"
ODD_VALUES = (
    None,
    True,
    0,
    -1,
    1,
    3,
    7,
    1000,
    10**5,
    2**24,
    2**40,
    10**30,
    0.5,
    1e300,
    float("nan"),
    "",
    "x",
    [],
    [0],
    {},
)
pytestmark = pytest.mark.filterwarnings("ignore:invalid escape sequence", "ignore::RuntimeWarning")

EFFORTS = pytest.mark.parametrize("rounds", [15, pytest.param(30, marks=pytest.mark.slow)])


def load(folder, **options):
    return jquant.load(folder, backend="reference", **options)


@pytest.fixture
def sharded():
    return tiny.save(small_llama()[0], max_shard_size="50KB")


def test_shards_make_the_same_model(sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert fingerprint(load(sharded)) == fingerprint(load(small_llama()[1]))


@pytest.mark.parametrize(
    ("config", "tensors", "error", "named"),
    [
        ({"model_type": "mamba"}, None, UnsupportedModelError, "mamba"),
        ({"architectures": ["LlamaForPainting"]}, None, UnsupportedModelError, "LlamaForPainting"),
        ({}, lambda t: t.pop(f"{UP}.weight"), CheckpointError, f"missing .*{UP[6:]}.weight"),
        ({}, lambda t: t.pop(f"{UP}.bias"), CheckpointError, f"missing {UP}.bias"),
        ({}, lambda t: t.update(extra=np.ones(2)), CheckpointError, "unused.*extra"),
        ({}, lambda t: t.update({f"{UP}.lora": np.ones(2)}), CheckpointError, f"unused.*{UP}.lora"),
        ({}, lambda t: t.update({f"{UP}.weight": np.ones((96, 64), np.int8)}), CheckpointError, "dtype int8"),
        (
            {},
            lambda t: t.update({f"{UP}.weight": np.ones((64, 96))}),
            CheckpointError,
            rf"{UP}.*\(64, 96\).*\(96, 64\)",
        ),
        ({"tie_word_embeddings": False}, None, CheckpointError, "missing lm_head.weight"),
        ({"mlp_bias": False}, None, CheckpointError, "unused.*bias"),
        ({"num_hidden_layers": 2}, None, CheckpointError, r"missing layers\.1"),
        ({"num_hidden_layers": 10**9}, None, CheckpointError, "num_hidden_layers.*limit is 1,024"),
        ({"head_dim": 10**9}, None, CheckpointError, "head_dim.*limit is 4,096"),
        ({"num_labels": 10**9}, None, CheckpointError, "num_labels"),
        ({"rope_parameters": {"partial_rotary_factor": 1e9}}, None, CheckpointError, "partial_rotary_factor"),
        ({"rms_norm_eps": -1.0}, None, CheckpointError, "epsilon"),
    ],
)
def test_errors_name_the_cause(config, tensors, error, named):
    with pytest.raises(error, match=named):
        load(tiny.edited(small_llama()[1], tensors=tensors, **config))


def test_quantizing_needs_finite_vectors_and_a_layer_to_quantize():
    folder = tiny.edited(small_llama()[1], tensors=lambda tensors: tensors["model.norm.weight"].fill(np.nan))
    with pytest.raises(SchemeError, match=r"model\.norm\.weight .*NaN"):
        load(folder, quantize="int8")
    with pytest.raises(SchemeError, match="no layer"):
        load(small_llama()[1], quantize=jquant.Scheme(dense=None))
    with pytest.raises(CheckpointError, match="no tokenizer files"):
        load(small_llama()[1], quantize="int8", calibration="text.txt")


def test_what_is_no_checkpoint_is_an_error(tmp_path):
    for source, named in ((tmp_path / "absent", "no folder"), (tmp_path, r"no config\.json"), (3, "Expected")):
        with pytest.raises(ModelNotFoundError, match=named):
            load(source)
    shutil.copy(small_llama()[1] / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match="no weights"):
        load(tmp_path)
    with pytest.raises(SchemeError, match="int9"):
        load(small_llama()[1], quantize="int9")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "not a whole safetensors file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(b"\xff" * 64), "header claims .* limit"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "git lfs pull"),
        (lambda path: path.unlink(), "shard .* is missing"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "link to a file that is gone"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, named):
    shard = max(sharded.glob("*.safetensors"))
    damage(shard)
    with pytest.raises(CheckpointError, match=named) as caught:
        load(sharded)
    assert shard.name in str(caught.value)


@pytest.mark.parametrize(
    "place", ["../model.safetensors", "{folder}/model.safetensors", "..\\model.safetensors", "a\0"]
)
def test_an_index_may_not_point_outside_its_folder(sharded, place):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a": place.format(folder=small_llama()[1])}}))
    with pytest.raises(CheckpointError, match="outside its folder"):
        load(sharded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_read(sharded, encoding):
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert fingerprint(load(sharded)) == fingerprint(load(small_llama()[1]))


def mutated(content, rng):
    """A copy with one value, at any depth, removed or replaced."""

    def places(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node[:3]):
            yield node, key
            if isinstance(child, dict | list):
                yield from places(child)

    content = copy.deepcopy(content)
    node, key = rng.choice(list(places(content)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return content


def count_refusals(attempt, rounds):
    """Runs `attempt(rng)` with seeds of its own, and fails on any other exception or on a large allocation."""
    refusals = 0
    tracemalloc.start()
    try:
        for seed in range(1000 * rounds, 1001 * rounds):
            with contextlib.suppress(jquant.JQuantError):
                refusals += 1
                attempt(random.Random(seed))
                refusals -= 1
            assert tracemalloc.get_traced_memory()[1] < 300e6, seed
    finally:
        tracemalloc.stop()
    return refusals


def json_attempt(folder, name, key=None):
    folder = tiny.edited(folder)
    content = json.loads((folder / name).read_text())

    def attempt(rng):
        changed = mutated(content, rng) if key is None else content | {key: mutated(content[key], rng)}
        (folder / name).write_text(json.dumps(changed))
        load(folder)

    load(folder)
    return attempt


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("llama", "t5") else pytest.mark.slow) for name in FAMILIES]
)
def test_mutated_configs(name):
    assert count_refusals(json_attempt(family(name)[1], "config.json"), 12)


@EFFORTS
@pytest.mark.parametrize("name", ["gptq3", "awq-gemv", "quark-w8a8", "compressed-w4a8", "fp8-blocks"])
def test_mutated_quantization_configs(name, rounds):
    assert count_refusals(json_attempt(quantized_llama(name)[0], "config.json", "quantization_config"), rounds)


@EFFORTS
@pytest.mark.parametrize("key", ["spec", "quantized"])
def test_mutated_manifests(key, rounds):
    assert count_refusals(json_attempt(VERSION_1 / "model", "jquant.json", key), 3 * rounds)


@EFFORTS
@pytest.mark.parametrize(
    "name", ["gptq4-ordered", "quanto4", "quark-int4-rows", "compressed4-ordered", "nf4-nested", "ours"]
)
def test_mutated_headers(name, rounds):
    folder = tiny.edited(VERSION_1 / "model" if name == "ours" else quantized_llama(name)[0])
    path = min(folder.glob("*.safetensors"))
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    names = sorted(header.keys() - {"__metadata__"})

    def attempt(rng):
        changed = copy.deepcopy(header)
        key = rng.choice(names)
        size, shape = np.diff(header[key]["data_offsets"]).item(), header[key]["shape"]
        # Most changes keep the file valid, so that they reach the decoders.
        match rng.randrange(5):
            case 0:
                changed = mutated(header, rng)
            case 1:
                changed[key]["shape"] = rng.choice([shape[::-1], [int(np.prod(shape))], [1, *shape], [*shape, 1]])
            case 2:
                changed[key] |= {"dtype": rng.choice(["U8", "BOOL", "F8_E4M3", "F8_E8M0"]), "shape": [size]}
            case 3:
                others = {"F32": "I32", "I32": "F32", "F16": "I16", "BF16": "F16", "U8": "I8", "I64": "F64"}
                changed[key]["dtype"] = others.get(header[key]["dtype"], "U8")
            case 4:
                other = rng.choice(names)
                changed[key], changed[other] = header[other], header[key]
        text = json.dumps(changed).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        load(folder)

    assert count_refusals(attempt, 2 * rounds)


@EFFORTS
@pytest.mark.parametrize("is_zip", [True, False])
def test_mutated_pickles(tmp_path, is_zip, rounds):
    path = tmp_path / "t.bin"
    torch.save(awkward_tensors(), path, _use_new_zipfile_serialization=is_zip)
    content = path.read_bytes()

    def attempt(rng):
        changed = bytearray(content[: rng.randrange(1, len(content))] if rng.random() < 0.1 else content)
        for _ in range(rng.randint(1, 3)):
            changed[rng.randrange(len(changed))] = rng.randrange(256)
        path.write_bytes(changed)
        for tensor in open_file(path).values():
            tensor.read()

    assert count_refusals(attempt, 15 * rounds)
