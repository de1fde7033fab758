"""`jquant bench`, and the benchmark for GPUs and TPUs at a size that a CPU can run."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.accelerator import report
from benchmarks.accelerator.workers import Job, Limits, run_jobs
from jquant.cli.app import app
from tests import tiny
from tests.kernels import stray_jobs

ROOT = Path(__file__).resolve().parents[1]
# What a machine that has only JAX and Flax lacks.
ABSENT = ["transformers", "safetensors", "huggingface_hub", "pydantic", "typer", "soundfile", "soxr"]


def run_python(absent, folder, *arguments):
    for name in absent:
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    environment = os.environ | {"PYTHONPATH": str(folder), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
def test_only_workers_open_the_device_and_they_need_no_cpu_kernels(tmp_path):
    script = """if True:
        import jax
        from benchmarks.accelerator import __main__, jobs, plan, weights
        for make_jobs, *_ in __main__._PHASES.values():
            make_jobs(plan.LLAMA_3_8B)
        jax.config.update("jax_num_cpu_devices", 1)  # Raises once a device is open.
        jax.default_backend = lambda: "gpu"
        print(jobs.head_call(plan.LLAMA_3_8B.model, plan.SCHEMES["int4"]).key)
        model = weights.random_model(plan.TOY.model.spec, plan.SCHEMES["int4"], "gpu")
        jax.default_backend = lambda: "cpu"
        jobs.jquant.generate(model, jax.numpy.ones((1, 1), int), max_new_tokens=1)
    """
    done = run_python([*ABSENT, "platformdirs", "llvmlite", "matplotlib", "torch"], tmp_path, "-c", script)
    assert done.stdout.startswith("gpu matmul") and "128256x4096" in done.stdout


@pytest.mark.slow
def test_the_benchmark_runs_at_toy_size(tmp_path):
    done = run_python(ABSENT, tmp_path, "-m", "benchmarks.accelerator", "--toy", "--output", tmp_path / "out")
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert all(job["passed"] for job in results["checks"])
    assert all(job["seconds"] > 0 for job in results["layers"] if "declined" not in job)
    assert all(job["tokens_per_second"] > 0 for job in results["models"])
    tuned = json.loads((tmp_path / "out" / "tuned.json").read_text())
    assert tuned == {"cpu": {job["key"]: job["fastest"] for job in results["tuning"]}}
    assert all(target["name"] in done.stdout for target in results["targets"])
    assert (tmp_path / "out" / "results.png").read_bytes().startswith(b"\x89PNG")


def limits(patience):
    return Limits(last_start=time.time() + 300, end=time.time() + 300, patience=patience)


@pytest.mark.slow
def test_jobs_go_on_beside_a_hang_a_failure_and_a_crash(tmp_path):
    jobs = [Job({"job": name}, getattr(stray_jobs, name)) for name in ("hang", "succeed", "fail", "crash", "succeed")]
    results = run_jobs(jobs, workers=2, limits=limits(3), folder=tmp_path)
    assert [result["status"] for result in results] == ["timed out", "ok", "failed", "crashed", "ok"]
    assert list(report.problems({"checks": results})) == [
        "checks, hang: timed out",
        "checks, fail: failed ValueError: no lowering",
        "checks, crash: crashed",
    ]
    short = Limits(last_start=time.time() + 0.5, end=time.time() + 0.5, patience=300)
    results = run_jobs(jobs[:2], workers=1, limits=short, folder=tmp_path)
    assert [result["status"] for result in results] == ["skipped", "skipped"]


@pytest.mark.slow
def test_jobs_time_alone(tmp_path):
    results = run_jobs([Job({}, stray_jobs.succeed)] * 6, workers=3, limits=limits(300), folder=tmp_path)
    spans = [span for result in results for span in (result["working"], result["timing"])]
    for result in results:
        start, stop = result["timing"]
        assert sum(other[0] < stop and start < other[1] for other in spans) == 1


def test_targets_are_met_missed_or_not_measured():
    times = {
        "bf16": [12, 12, 12, 12, 100],
        "int4-g128": [3, 4, 4, 6, 125],
        "torch int4": [3, 4, 16, 24],
        "int8": [6, 6],
    }
    layers = [
        {"name": name, "rows": rows, "seconds": seconds}
        for name, row in times.items()
        for rows, seconds in zip((1, 4, 16, 64, 2048), row, strict=False)
    ]
    models = [{"name": "int4-g128", "tokens_per_second": 500, "bytes": 4e9}]
    found = report.targets({"device": [{"copy_bytes_per_second": 3e12}], "layers": layers, "models": models})
    assert [target["figure"] for target in found[:4]] == pytest.approx([3, 2, 0.8, 2 / 3])
    assert [found[index]["met"] for index in (0, 2, 3, -2)] == [True, False, True, None]


@pytest.mark.slow
def test_bench_tunes_and_times_a_model(tmp_path, monkeypatch):
    monkeypatch.setenv("JQUANT_TUNING_TABLE", str(tmp_path / "tuned.json"))
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    arguments = ["bench", str(tiny.gpt2()[1]), "--quantize", "int8", "--prompt-tokens", "1", "--new-tokens", "4"]
    run = functools.partial(CliRunner().invoke, app, catch_exceptions=False)
    result = json.loads(run([*arguments, "--tune", "--json"]).stdout)
    assert result["prefill_tokens_per_second"] > 0 and result["decode_tokens_per_second"] > 0
    assert {entry["key"].split()[1] for entry in result["tuning"]} == {"matmul", "lookup", "attention"}
    assert all(len(entry["seconds"]) > 1 and not entry["faults"] for entry in result["tuning"])
    stored = json.loads((tmp_path / "tuned.json").read_text())[result["device"]]
    assert stored == {entry["key"]: entry["fastest"] for entry in result["tuning"]}
    assert "tokens/s (1 x 4 tokens)" in run(arguments).stdout
