"""What each device holds, what the devices exchange, and what is saved."""

import functools
import json

import pytest

import jquant
from tests import tiny
from tests.families import harness
from tests.sharding import jobs
from tests.sharding.checkpoints import odd_llama, source
from tests.sharding.workers import on_eight_devices, on_two_processes

slow = pytest.mark.slow
WIDTH, HIDDEN, LAYERS, VOCABULARY = 512, 1024, 3, 2000


@functools.cache
def even_llama():
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    return tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | sizes | heads))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("scheme", [pytest.param(None, marks=slow), "int8"])
def test_each_device_holds_its_share_and_the_host_about_one_tensor(scheme):
    (whole,), _, usual_peak = on_eight_devices(jobs.footprint, even_llama(), None, quantize=scheme)
    for mesh, shares in {"model=8": 8, "fsdp=8": 8, "data=2,fsdp=2,model=2": 4}.items():
        held, reports, peak = on_eight_devices(jobs.footprint, even_llama(), mesh, quantize=scheme)
        assert held == [sum(report.device_bytes for report in reports.values())] * 8
        # Norms are on every device, and the vocabulary is padded.
        assert whole / shares <= held[0] < 1.05 * whole / shares
        assert peak < usual_peak + 4 * 2 * HIDDEN * WIDTH


def test_inspect_says_what_is_padded_and_what_is_replicated():
    printed = on_eight_devices(jobs.command, "inspect", odd_llama(), "--mesh", "model=8", "--json")
    placements = {
        layer["path"].removeprefix("decoder.blocks.0."): layer["placement"] for layer in json.loads(printed)["layers"]
    }
    assert placements["attention.qkv"] == (
        "outputs split, 9 heads padded to 16, 3 key heads replicated to 6 and padded to 8"
    )
    assert placements["feed_forward.down"] == "inputs split, 224 features padded to 256"
    assert placements["attention_norm"] == "replicated"
    table = on_eight_devices(jobs.command, "inspect", source("gptq4-ordered")[0], "--mesh", "fsdp=2,model=3")
    assert "inputs gathered and split, fully sharded" in table and table.endswith("each device of fsdp=2,model=3\n")


@pytest.mark.parametrize(
    "weights", ["float", pytest.param("int4", marks=slow), "gptq3-v2-ordered", pytest.param("quanto-w8a8", marks=slow)]
)
def test_saving_gives_the_files_of_one_device(weights, tmp_path):
    folder, options = source(weights)
    for name, mesh in {"one": None, "many": "fsdp=2,model=4"}.items():
        on_eight_devices(jobs.saved, folder, tmp_path / name, [mesh], **options)
    assert files(tmp_path / "many/0") == files(tmp_path / "one/0")


@slow
def test_two_processes_save_the_files_of_one_device(tmp_path):
    jquant.save(jquant.load(odd_llama(), quantize="int8"), tmp_path / "one")
    on_two_processes(jobs.saved, odd_llama(), tmp_path, ["fsdp=2,model=2", {"scheme": "int8"}])
    assert files(tmp_path / "0") == files(tmp_path / "1") == files(tmp_path / "one")


@slow
def test_a_model_moves_between_meshes_and_backends(tmp_path):
    folder, steps = harness.family("mixtral")[1], [None, {"mesh": "model=3"}, {"scheme": "int8"}, {"backend": "tpu"}]
    assert on_eight_devices(jobs.saved, folder, tmp_path / "a", steps) == ("tpu", {"model": 3})
    steps += [{"mesh": "fsdp=8"}, {"mesh": None}]
    assert on_eight_devices(jobs.saved, folder, tmp_path / "b", steps) == ("tpu", None)
    on_eight_devices(jobs.saved, folder, tmp_path / "one", [None, {"scheme": "int8"}])
    assert files(tmp_path / "a/0") == files(tmp_path / "b/0") == files(tmp_path / "one/0")


@slow
def test_calibration_gives_the_weights_of_one_device(tmp_path):
    data = {"calibration": tiny.token_ids(2, 16)}
    runs = {
        "one": ([None], "int4"),
        "loaded": (["model=4"], "int4"),
        "later": (["model=4", {"scheme": "int4"} | data], None),
    }
    for name, (steps, scheme) in runs.items():
        options = {"quantize": scheme} | data if scheme else {}
        _, mesh = on_eight_devices(jobs.saved, odd_llama(), tmp_path / name, steps, **options)
        assert mesh == (steps[0] and {"model": 4})
    assert files(tmp_path / "loaded/0") == files(tmp_path / "later/0") == files(tmp_path / "one/0")


@slow
def test_fully_sharded_weights_are_gathered_packed_and_one_layer_at_a_time():
    ids = tiny.token_ids(8, 4)
    found, temporary = on_eight_devices(jobs.compiled_generation, even_llama(), "fsdp=8", ids, quantize="int8")
    smallest, block = WIDTH * WIDTH, WIDTH * (4 * WIDTH + 3 * HIDDEN)
    assert found.keys() <= {"all-gather", "all-reduce"}
    assert {dtype for dtype, size in found["all-gather"] if size >= smallest // 4} == {"u32"}
    assert temporary < 1.5 * block
