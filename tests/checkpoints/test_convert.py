"""`jquant convert`, its smoothing, and `jquant inspect`."""

import json
import tracemalloc

import jax
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

import jquant
from jquant.cli.app import app
from jquant.errors import CheckpointError, SaveError, SchemeError
from jquant_kernels.samples import relative_error
from tests import tiny
from tests.checkpoints.harness import fingerprint, quantized_llama, read_tensors, rewritten, small_llama, write_tensors
from tests.families.harness import family

IDS = tiny.token_ids(2, 6)


@pytest.fixture
def command():
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


def load(folder, **options):
    return jquant.load(folder, backend="reference", **options)


def scales_for(folder, path, seed=0):
    """Random ranges, as a published file has them: one for the input of each matrix, under its full name."""
    rng, tensors = np.random.default_rng(seed), read_tensors(folder / "model.safetensors")
    matrices = {name.removesuffix(".weight"): array for name, array in tensors.items() if array.ndim == 2}
    ranges = {name: torch.tensor(rng.uniform(0.1, 50, a.shape[1])).half() for name, a in matrices.items()}
    torch.save(ranges, path)


def test_the_command_gives_what_load_gives(command, tmp_path):
    source = tiny.edited(small_llama()[1])
    (source / "LICENSE").write_text("terms")
    arguments = ("convert", source, tmp_path, "--quantize", "int4", "--copy-files", "LICENSE")
    result = json.loads(command(*arguments, "--json").stdout)
    assert result["bytes"] == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert (tmp_path / "LICENSE").read_text() == "terms"
    assert fingerprint(load(tmp_path)) == fingerprint(load(source, quantize="int4"))
    refused = command(*arguments)
    assert refused.exit_code == 1 and refused.stderr.count("\n") == 1 and "overwrite" in refused.stderr
    assert command(*arguments, "--force").exit_code == 0
    assert "no file NOTICE" in command(*arguments, "--force", "--copy-files", "NOTICE").stderr


@pytest.mark.slow
def test_the_command_calibrates_on_a_text_file(command, tmp_path):
    source, ids = tiny.edited(small_llama()[1]), tiny.token_ids(1, 40)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    (tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in ids[0]))
    arguments = ("convert", source, tmp_path / "model", "--quantize", "int2")
    assert "--calibration" in command(*arguments).stderr
    assert command(*arguments, "--calibration", tmp_path / "text.txt").exit_code == 0
    assert fingerprint(load(tmp_path / "model")) == fingerprint(jquant.load(source, quantize="int2", calibration=ids))


def test_a_quantized_checkpoint_is_converted_as_it_is(tmp_path):
    folder = quantized_llama("quanto-w8a8")[0]
    jquant.convert(folder, tmp_path)
    assert fingerprint(load(tmp_path)) == fingerprint(load(folder))


def test_dtype_is_that_of_the_stored_matrices(tmp_path):
    model, folder = small_llama()
    jquant.convert(folder, tmp_path / "half", dtype="float16")
    expected = model.model.embed_tokens.weight.half().numpy()
    np.testing.assert_array_equal(load(tmp_path / "half").embedding.export()[0], expected, strict=True)
    large = rewritten(folder, lambda tensors: tensors["model.embed_tokens.weight"].fill(1e6))
    with pytest.raises(SaveError, match="beyond the range of float16"):
        jquant.convert(large, tmp_path / "large", dtype="float16")


def test_conversion_holds_a_layer_and_a_shard_at_a_time(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 16}
    folder = tiny.save(tiny.build("LlamaForCausalLM", **tiny.LLAMA | sizes))
    jquant.convert(small_llama()[1], tmp_path / "warm")
    tracemalloc.start()
    jquant.convert(folder, tmp_path / "deep", shard_bytes=500_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 500_000 < peak < (folder / "model.safetensors").stat().st_size / 4


@pytest.mark.slow
def test_a_table_is_rounded_from_its_file_as_it_is_in_memory_and_never_held_in_floats(tmp_path):
    model = tiny.build("LlamaForCausalLM", **tiny.LLAMA | {"vocab_size": 60_001, "tie_word_embeddings": True})
    folder, table = tiny.save(model), model.model.embed_tokens.weight
    jquant.convert(model.state_dict(), tmp_path / "memory", config=folder, quantize="int8")
    tracemalloc.start()
    jquant.convert(folder, tmp_path / "file", quantize="int8")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.75 * table.nbytes
    shards = [(tmp_path / name / "jquant-00001.safetensors").read_bytes() for name in ("memory", "file")]
    assert shards[0] == shards[1]


@pytest.mark.parametrize("name", ["opt", "gemma2", "gptj", "gpt_neox", "mixtral"])
def test_smoothing_changes_the_weights_and_not_the_model(name, tmp_path):
    folder = family(name)[1]
    scales_for(folder, tmp_path / "scales.pt")
    jquant.convert(folder, tmp_path / "smooth", activation_scales=tmp_path / "scales.pt")
    plain, smooth = load(folder), load(tmp_path / "smooth")
    assert relative_error(*(m.decoder.blocks[0].attention.qkv.export()[0] for m in (smooth, plain))) > 1
    assert relative_error(smooth(IDS).logits, plain(IDS).logits) < 1e-5


def test_smoothing_evens_out_the_ranges(tmp_path):
    folder = small_llama()[1]
    ranges = np.linspace(0.5, 40, 64, dtype=np.float32)
    names = ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.gate_proj")
    write_tensors(tmp_path / "scales.safetensors", dict.fromkeys(names, ranges))
    jquant.convert(folder, tmp_path / "smooth", activation_scales=tmp_path / "scales.safetensors")
    plain, smooth = (load(each).decoder.blocks[0] for each in (folder, tmp_path / "smooth"))
    new_ranges = ranges * smooth.attention_norm.export()[0] / plain.attention_norm.export()[0]
    np.testing.assert_allclose(np.abs(smooth.attention.qkv.export()[0]).max(0), new_ranges, rtol=1e-5)


def test_smoothing_is_refused_where_it_would_not_be_exact(tmp_path):
    scales = tmp_path / "scales.pt"
    scales_for(family("bert")[1], scales)
    for folder, error, named in (
        (family("bert")[1], SchemeError, "only for pre-norm"),
        (quantized_llama("gptq2")[0], SchemeError, "already quantized"),
        (small_llama()[1], CheckpointError, "no entry for .*q_proj"),
    ):
        with pytest.raises(error, match=named):
            jquant.convert(folder, tmp_path / "smooth", activation_scales=scales)
    assert not (tmp_path / "smooth").exists()


def test_inspect_shows_formats_sizes_and_kernels(command):
    folder = quantized_llama("gptq4-symmetric")[0]
    result = json.loads(command("inspect", folder, "--json").stdout)
    down = next(layer for layer in result["layers"] if layer["path"].endswith("down"))
    assert (result["family"], result["bytes"]) == ("llama", jquant.weight_bytes(jquant.load(folder)))
    assert (down["formats"], down["bits_per_weight"], down["bytes"]) == (["int4/g32"], 4.5, 64 * (48 + 6 + 4))
    assert jax.default_backend() != "cpu" or "Matmul" in down["kernels"][0]["kernel"]
    table = command("inspect", folder, "--backend", "reference").stdout.splitlines()
    (row,) = (line for line in table if ".down " in line)
    assert row.split()[1:6] == ["64x96", "int4/g32", "4.50", "3,712", "xla"] and "reference backend" in row
    assert table[-1].startswith("llama on reference")
