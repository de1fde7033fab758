"""Turns the results into a table, a list of targets and a plot."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.accelerator.plan import BF16, TORCH, UNIFORM
from benchmarks.accelerator.workers import Result

_DECODE_ROWS = (1, 4, 16)


def targets(results: dict[str, list[Result]]) -> list[Result]:
    """Each H100 target beside its figure, which is None unless all that it needs was measured."""
    seconds = _block_seconds(results)

    def speedup(name: str, over: str, rows: Sequence[int], merge: Callable[[list[float]], float] = min) -> float | None:
        if any((each, count) not in seconds for each in (name, over) for count in rows):
            return None
        return merge([seconds[over, count] / seconds[name, count] for count in rows])

    found = []
    for name in (UNIFORM, "int4"):
        over_torch = speedup(name, TORCH, (*_DECODE_ROWS, 64), statistics.geometric_mean)
        found += [
            (f"{name} over bf16, least of 1, 4 and 16 rows", speedup(name, BF16, _DECODE_ROWS), 2.5, 3.2),
            (f"{name} over torch, geometric mean of 1, 4, 16 and 64 rows", over_torch, 2.0, None),
            (f"{name} over bf16, 2048 rows", speedup(name, BF16, (2048,)), 0.85, None),
            (f"{name} model's share of the copy bandwidth", _bandwidth_shares(results).get(name), 0.6, 0.75),
        ]
    for name in ("int8", "fp8"):
        found.append((f"{name} over bf16, least of 1, 4 and 16 rows", speedup(name, BF16, _DECODE_ROWS), 1.6, 1.85))
    return [
        {
            "name": name,
            "figure": figure,
            "target": target,
            "aim": aim,
            "met": None if figure is None else figure >= target,
        }
        for name, figure, target, aim in found
    ]


def problems(results: dict[str, list[Result]]) -> Iterator[str]:
    for phase, jobs in results.items():
        for job in jobs:
            labels = list(job.values())[: list(job).index("status")]
            found = [*(f"{name} {fault}" for name, fault in job.get("faults", {}).items()), *job.get("warnings", [])]
            if job["status"] not in ("ok", "skipped"):
                found.append(f"{job['status']} {job.get('error', '')}".strip())
            yield from (f"{phase}, {' '.join(map(str, labels))}: {problem}" for problem in found)


def lines(results: dict[str, list[Result]]) -> Iterator[str]:
    yield from problems(results)
    (device,), seconds = results["device"], _block_seconds(results)
    yield f"\n{device['kind']} copies {device['copy_bytes_per_second'] / 1e9:.0f} GB/s; jax {device['versions']['jax']}"
    passed, faults = (sum(len(job.get(key, ())) for job in results["checks"]) for key in ("passed", "faults"))
    yield f"Variants: {passed} agree with the reference, {faults} do not."
    for phase, jobs in results.items():
        if skipped := sum(job["status"] == "skipped" for job in jobs):
            yield f"No time for {skipped} of {len(jobs)} jobs in {phase}; --minutes gives more."
    counts = sorted({job["rows"] for job in results["layers"]})
    yield f"\n{'Microseconds a block, by rows':30}" + "".join(f"{count:>10}" for count in counts)
    for name in dict.fromkeys(job["name"] for job in results["layers"]):
        cells = (f"{1e6 * seconds[name, count]:.1f}" if (name, count) in seconds else "-" for count in counts)
        yield f"{name:30}" + "".join(f"{cell:>10}" for cell in cells)
    yield "\nWhole model, one sequence"
    shares = _bandwidth_shares(results)
    for job in results["models"]:
        name, speed = job["name"], job.get("tokens_per_second")
        yield f"{name:30}" + (f"{speed:>10.1f} tokens/s, {shares[name]:.0%} of the copy" if speed else f"{'-':>10}")
    yield f"\n{'Targets for an H100':66}{'figure':>7}{'target':>7}{'aim':>7}"
    for target in targets(results):
        cells = ("-" if target[key] is None else f"{target[key]:.2f}" for key in ("figure", "target", "aim"))
        verdict = {True: "met", False: "missed", None: "not measured"}[target["met"]]
        yield f"{target['name']:66}" + "".join(f"{cell:>7}" for cell in cells) + f"  {verdict}"


def plot(results: dict[str, list[Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, seconds = Figure(figsize=(12, 4.5), layout="constrained"), _block_seconds(results)
    layers, models = figure.subplots(1, 2, width_ratios=(3, 2))
    for name in dict.fromkeys(name for name, _ in seconds):
        counts = sorted(count for each, count in seconds if each == name and (BF16, count) in seconds)
        speedups = [seconds[BF16, count] / seconds[name, count] for count in counts]
        layers.plot(counts, speedups, "o--" if " " in name else "o-", label=name)
    layers.set_xscale("log", base=2)
    layers.set(xlabel="Rows", ylabel="Speed over bf16 in XLA", title="The four matmuls of a block", ylim=0)
    figure.legend(loc="outside left center", frameon=False)
    speeds = {job["name"]: job["tokens_per_second"] for job in results["models"] if "tokens_per_second" in job}
    labels = [name.replace(" ", "\n", 1) for name in speeds]
    models.bar_label(models.bar(labels, list(speeds.values())), fmt="%.0f")
    models.set(ylabel="Tokens/s", title="Whole model, one sequence")
    figure.suptitle(results["device"][0]["kind"])
    figure.savefig(path, dpi=130)


def _block_seconds(results: dict[str, list[Result]]) -> dict[tuple[str, int], float]:
    return {(job["name"], job["rows"]): job["seconds"] for job in results["layers"] if "seconds" in job}


def _bandwidth_shares(results: dict[str, list[Result]]) -> dict[str, float]:
    bandwidth = results["device"][0]["copy_bytes_per_second"]
    timed = (job for job in results["models"] if "tokens_per_second" in job)
    return {job["name"]: job["tokens_per_second"] * job["bytes"] / bandwidth for job in timed}
