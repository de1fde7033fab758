import json

import numpy as np
import pytest
import tokenizers

import jquant
from benchmarks.cpu import report, turns
from benchmarks.cpu.__main__ import main
from benchmarks.cpu.contest import Sample, Setting
from benchmarks.cpu.files import kept
from benchmarks.cpu.random_models import IMPORTED, imported_files
from benchmarks.cpu.rows import SCHEMES, all_rows
from jquant.nn.layer import layers
from tests import tiny

ROWS = {row.name: row for row in all_rows()}


def judged(name, *figures):
    row = ROWS[name]
    samples = {
        system: [Sample(figures={row.unit: figure}, output="") for figure in rounds]
        for system, rounds in zip(row.systems, figures, strict=True)
    }
    return report.result(row, samples)


def test_a_ratio_is_the_median_of_the_rounds_against_the_best_peer():
    result = judged("bert/int8", [100, 300, 150], [10, 10, 10], [80, 200, 200])
    assert (result.peer, result.ratio) == ("onnxruntime int8", 1.25)
    assert result.markdown().endswith("| 1.25x | 1.2x met | 2x **missed** |")


def test_fewer_seconds_and_bytes_are_better():
    assert judged("convert/memory", [500], [1500]).ratio == pytest.approx(3)
    assert judged("help/time", [0.2]).meets(1) and not judged("help/time", [0.4]).meets(1)
    assert judged("embed/time", [2]).ratio is None


def test_each_row_runs_once_beside_its_peers():
    assert len(ROWS) == len(all_rows())
    heats = list(turns.heats(list(ROWS.values())))
    assert [row for heat in heats for row in heat] == list(ROWS.values())
    assert all(len({row.work for row in heat}) == 1 for heat in heats)


def test_every_format_of_a_scheme_has_a_row():
    schemes = jquant.quantization.SCHEMES
    assert {scheme.dense for scheme in schemes.values()} == {schemes[name].dense for name in SCHEMES}


def test_an_interrupted_conversion_leaves_nothing(tmp_path):
    def write(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kept(tmp_path / "model", write)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tool", IMPORTED)
def test_the_imported_checkpoints_load_packed(tool, tmp_path):
    source = tiny.edited(tiny.llama()[1], hidden_size=192, intermediate_size=256, head_dim=48, num_hidden_layers=1)
    folder = imported_files(tool, str(source), Setting(cache=tmp_path, text=tmp_path, audio=tmp_path, threads=1))
    weights = [layer.stored_weight() for _, layer in layers(jquant.load(folder)) if layer.is_quantized]
    assert [weight.format.bits for weight in weights] == [4] * 4
    assert all((weight.order is not None) == (tool == "gptq-ordered") for weight in weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--rows", "decoding"], "no row is named"), (["--rows", "bert", "--text", "absent.txt"], "pass --text")],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_gives_a_table_json_and_a_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(turns.os, "environ", dict(turns.os.environ))
    monkeypatch.setattr(turns.os, "sched_setaffinity", lambda *_: None, raising=False)
    source = tiny.edited(tiny.llama()[1])
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i + 3 for i, c in enumerate("0123456789, ")}, []))
    tokenizer.save(str(source / "tokenizer.json"))
    paths = {"--model": source, "--cache": tmp_path, "--json": tmp_path / "a.json", "--plot": tmp_path / "a.svg"}
    main(["--rows", "schemes/int8", "--rounds", "1", *(f"{flag}={path}" for flag, path in paths.items())])
    (result,) = json.loads(paths["--json"].read_text())
    assert result["ratio"] == pytest.approx(np.divide(*result["rounds"].values())[0])
    assert f"{result['ratio']:.2f}x" in capsys.readouterr().out
    assert "schemes/int8" in paths["--plot"].read_text()
