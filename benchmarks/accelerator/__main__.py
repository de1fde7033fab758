"""Checks every kernel variant on this GPU or TPU, tunes, then times a random model of Llama-3-8B's shape."""

import argparse
import dataclasses
import importlib.util
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.accelerator import plan, report
from benchmarks.accelerator.workers import Limits, Result, run_jobs
from jquant_kernels import tuning
from jquant_kernels.dispatch import table

# Each phase's jobs; its `Limits` as shares of the budget: last start, end and patience; and the device memory that a
# job may take. What a phase leaves over goes to the next.
_PHASES = {
    "checks": (plan.checks, (0.14, 0.18, 0.09), 3 << 30),
    "tuning": (plan.tunings, (0.56, 0.63, 0.16), 5 << 30),
    "layers": (plan.layers, (0.77, 0.82, 0.11), 5 << 30),
    "models": (plan.models, (0.9, 1.0, 0.2), 14 << 30),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/accelerator"), help="a folder for the results")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time budget")
    parser.add_argument("--workers", type=int, help="processes at once; by default what the machine has room for")
    parser.add_argument("--toy", action="store_true", help="tiny shapes on any device, to test this program")
    arguments = parser.parse_args()
    if not arguments.minutes > 0 or (arguments.workers is not None and arguments.workers < 1):
        parser.error("--minutes and --workers must be positive")
    size, output = plan.TOY if arguments.toy else plan.LLAMA_3_8B, arguments.output
    start, budget = time.time(), 60 * arguments.minutes
    output.mkdir(parents=True, exist_ok=True)
    os.environ[table.PATH_VARIABLE] = str(output / "tuned.json")
    # An earlier run's choices would otherwise serve, unreported, wherever this one has no time to tune.
    table.user_path().unlink(missing_ok=True)
    # Workers share the GPU with each other and with PyTorch. This process never opens it.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    with tempfile.TemporaryDirectory() as locks:
        whole = Limits(last_start=start + budget, end=start + budget, patience=budget)
        results = {"device": run_jobs(plan.device(size), workers=1, limits=whole, folder=Path(locks))}
        (device,) = results["device"]
        if device["status"] != "ok":
            parser.exit(1, f"JAX cannot use the device: {device.get('error', device['status'])}\n")
        if device["backend"] not in ("gpu", "tpu") and not arguments.toy:
            parser.exit(1, "JAX sees no GPU or TPU. Install its plugin for yours, or pass --toy.\n")
        for name, (make_jobs, (last_start, end, patience), job_bytes) in _PHASES.items():
            results[name] = run_jobs(
                make_jobs(size),
                workers=arguments.workers or _workers(device, job_bytes),
                limits=Limits(
                    last_start=start + last_start * budget, end=start + end * budget, patience=patience * budget
                ),
                folder=Path(locks),
            )
            if name == "tuning":
                tuning.store(_measurement(job) for job in results[name] if "seconds" in job)
            summary = {"model": dataclasses.asdict(size.model), "seconds": time.time() - start}
            summary |= {"targets": report.targets(results)} if "models" in results else {}
            (output / "results.json").write_text(json.dumps(summary | results, indent=1) + "\n")

    print(*report.lines(results), sep="\n")
    if importlib.util.find_spec("matplotlib") is None:
        print("\nNo plot, since matplotlib is not installed.")
    else:
        report.plot(results, output / "results.png")
    print(f"\nWrote {output} in {time.time() - start:.0f} s.")
    return 1 if any(report.problems(results)) else 0


def _workers(device: Result, job_bytes: int) -> int:
    """A TPU serves one process at a time."""
    if device["backend"] != "gpu":
        return 1
    return max(1, min(12, len(os.sched_getaffinity(0)) * 3 // 4, device["memory_bytes"] // job_bytes))


def _measurement(job: Result) -> tuning.Measurement:
    return tuning.Measurement(**{field.name: job[field.name] for field in dataclasses.fields(tuning.Measurement)})


if __name__ == "__main__":
    sys.exit(main())
