"""`jquant eval`, and the comparison behind it."""

import json
import sys
import weakref

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jquant
from jquant.cli import app as cli
from jquant.evaluation import Baseline, Report, Text, comparison, evaluate, plotting
from tests.evaluation import models

TEXT = models.words(80)
SMALL = ("--length", "16", "--batch-size", "2")


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)


def run(*arguments):
    return CliRunner().invoke(cli.app, ["eval", str(models.llama()[1]), *arguments], catch_exceptions=False)


def results(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["results"]


def test_table_json_and_plot_agree(tmp_path):
    arguments = ("text.txt", *SMALL, "--no-speed", "-q", "int8", "-q", "none")
    exact, int8, unquantized = results(*arguments)
    assert 0 < int8["fidelity"]["kl"] < 0.01 and unquantized["fidelity"]["kl"] == pytest.approx(0, abs=1e-6)
    assert int8["weight_bytes"] < exact["weight_bytes"] / 3
    lines = run(*arguments, "--plot", "loss.svg").stdout.splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert titles == ["Scheme", "MB", "Perplexity", "KL", "Top-1 %", "Load s"]
    assert [row[0] for row in rows] == ["float32", "int8", "none"]
    assert float(rows[1][3].split()[0]) == pytest.approx(int8["fidelity"]["kl"], rel=0.01)
    assert "Size (MB)" in (tmp_path / "loss.svg").read_text()


def test_text_keeps_its_spaces_but_not_its_platform(tmp_path, monkeypatch):
    seen = []
    report = Report(model="tiny", device="cpu", results=())
    monkeypatch.setattr("jquant.evaluation.evaluate", lambda _, data, *rest, **options: seen.append(data) or report)
    (tmp_path / "text.txt").write_bytes(" \r\n = Café = \r\n".encode("utf-16"))
    assert "--encoding" in run("text.txt").stderr
    results("text.txt", "--encoding", "utf-16", "--windows", "0")
    assert seen == [Text(text=" \n = Café = \n", windows=None)]


def test_one_model_is_in_memory_at_a_time(monkeypatch):
    weights = []

    def load(source, **options):
        assert not any(weight() is not None for weight in weights)
        model = jquant.load(source, **options)
        weights.extend(map(weakref.ref, jax.tree.leaves(model.decoder)))
        return model

    monkeypatch.setattr(comparison, "load", load)
    schemes = {"first": "int8", "second": "int8"}
    report = evaluate(models.llama()[1], Text(text=TEXT, length=16), schemes, speed=False, batch_size=2)
    assert [result.name for result in report.results] == ["float32", "first", "second"] and weights


@pytest.mark.slow
def test_speed_and_layers_are_drawn_and_listed():
    report = evaluate(models.llama()[1], Text(text=TEXT, length=16), ["int8"], layers=True, batch_size=2)
    int8 = report.results[1]
    points = [tuple(panel.lines[1].get_xydata()[0]) for panel in plotting.draw(report).axes]
    costs = (int8.weight_bytes / 1e6, int8.speed.decoding, int8.speed.scoring)
    assert points == [(cost, int8.fidelity.kl) for cost in costs]
    assert all(0 < layer.own < 0.05 and layer.path in report.table() for layer in int8.layers) and int8.layers


def test_saved_folder_scores_as_its_scheme_does():
    jquant.save(jquant.load(models.llama()[1], quantize="int8"), "saved")
    _, direct, saved = results("text.txt", *SMALL, "--no-speed", "-q", "int8", "-q", "saved")
    assert (saved["fidelity"], saved["weight_bytes"]) == (direct["fidelity"], direct["weight_bytes"])
    with pytest.raises(jquant.JQuantError, match="already quantized"):
        evaluate("saved", Text(text=TEXT, length=16), ["int4"])


@pytest.mark.slow
def test_calibration_reaches_the_scheme():
    _, found = results("text.txt", *SMALL, "--no-speed", "-q", "int4", "--calibration", "text.txt")
    model, ids = jquant.load(models.llama()[1]), [models.llama()[2](TEXT).input_ids]
    baseline = Baseline(model, Text(text=TEXT, length=16).batch(model).split(2))
    expected = baseline.compare(jquant.quantize(model, "int4", calibration=np.array(ids)))
    assert found["fidelity"]["kl"] == pytest.approx(expected.kl)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.txt", "absent.txt cannot be read"),
        ("text.txt", "80 tokens, too few for a window of 512"),
        ("text.txt --length 2", "use a length of at least 3"),
        ("text.txt -q int8 int4", "Each scheme needs its own --quantize"),
        ("text.txt -q int77", "int77"),
        ("text.txt --length 16 -q ./absent", "absent"),
        ("text.txt --layers", "name a scheme"),
        ("text.txt --calibration text.txt", "no scheme to calibrate"),
        ("text.txt -q int4 --calibration absent.jsonl", "no calibration file absent.jsonl"),
        ("text.txt -q int2", "calibrat"),
        ("text.txt --plot loss.png", "name at least one"),
        ("text.txt -q int8 --plot loss", "end it in .png"),
        ("text.txt -q int8 --plot absent/loss.png", "does not exist"),
        ("text.txt --target-language de", "--target-language does not apply"),
        ("text.txt --references text.txt", "ask for the translation with a prompt"),
        ("text.txt --references text.txt --prompt translate", "has no {}"),
        (".", "holds no audio files"),
        ("absent.wav", "no audio file absent.wav"),
    ],
)
def test_a_mistake_gives_one_line(arguments, message):
    result = run(*arguments.split(), "--no-speed")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("module", "arguments"),
    [("sacrebleu", "--references text.txt"), ("matplotlib.backend_bases", "-q int8 --plot loss.png")],
)
def test_a_missing_library_names_the_extra(module, arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    result = run("text.txt", *arguments.split())
    assert result.exit_code == 1 and module in result.stderr and "pip install '.[eval]'" in result.stderr


@pytest.mark.slow
def test_a_mesh_gives_the_same_figures():
    arguments = ("text.txt", *SMALL, "--no-speed", "--layers", "-q", "int4")
    (_, alone), (_, spread) = results(*arguments), results(*arguments, "--mesh", "model=1")
    assert spread["fidelity"]["kl"] == pytest.approx(alone["fidelity"]["kl"], rel=0.01)
    assert spread["layers"][-1]["own"] == pytest.approx(alone["layers"][-1]["own"], rel=0.01)
    assert run(*arguments, "--mesh", "model=4096").exit_code != 0
