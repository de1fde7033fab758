"""Times greedy generation beside CTranslate2 and llama.cpp, in turn, and prints the ratios."""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import platformdirs
import tokenizers

from benchmarks.cpu.engines import ENGINES
from benchmarks.cpu.worker import Setup, measure

# Rows, prompt tokens and new tokens.
WORKLOADS = {
    "decode": (1, 16, 64),
    "decode-after-2048": (1, 2048, 48),
    "decode-batch-16": (16, 16, 32),
    "prefill-512": (1, 512, 1),
}
RATIOS = (("jquant int4", "llama.cpp Q4_0"), ("jquant int8", "llama.cpp Q8_0"), ("jquant int8", "CTranslate2 int8"))
# Any working model continues a count, so an engine that was set up wrongly shows in its text.
_TEXT = ", ".join(map(str, range(1, 2000)))
_SETTLING_SECONDS = 0.3


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Llama: Hub name or folder")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--json", type=Path, help="also write every timing to this file")
    return parser.parse_args()


def _time_all(arguments: argparse.Namespace) -> dict[str, dict[str, list[float]]]:
    """Tokens a second by workload, engine and round."""
    folder = Path(arguments.model).resolve()
    if not folder.is_dir():
        wanted = ["*.json", "model*.safetensors", "merges.txt"]
        folder = Path(huggingface_hub.snapshot_download(arguments.model, allow_patterns=wanted))
    stamp = (folder / "config.json").stat().st_mtime_ns
    scratch = platformdirs.user_cache_path("jquant") / "benchmarks" / f"{folder.name}-{stamp}"
    scratch.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.array(tokenizer.encode(_TEXT).ids, np.int32)
    speeds: dict[str, dict[str, list[float]]] = {}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in arguments.engines}
        for workload in arguments.workloads:
            rows, length, count = WORKLOADS[workload]
            prompts = ids[: rows * length].reshape(rows, length)
            speeds[workload] = {name: [] for name in workers}
            # The first round loads, compiles and warms up.
            for round_index in range(arguments.rounds + 1):
                for name, worker in workers.items():
                    time.sleep(_SETTLING_SECONDS)
                    setup = Setup(name, folder, scratch, arguments.threads)
                    result = worker.submit(measure, setup, prompts, count).result()
                    if round_index:
                        speeds[workload][name].append(result.tokens_per_second)
                    else:
                        print(f"{workload}, {name}: {tokenizer.decode(result.tokens[:16])!r}", file=sys.stderr)
    return speeds


def _print_table(speeds: dict[str, dict[str, list[float]]], engines: list[str]) -> None:
    print("| Tokens/s, median |", " | ".join(speeds), "|")
    print("|---" * (len(speeds) + 1) + "|")
    for name in engines:
        print(f"| {name} |", " | ".join(f"{statistics.median(by[name]):,.1f}" for by in speeds.values()), "|")
    for ours, peer in RATIOS:
        if ours in engines and peer in engines:
            ratios = (np.median(np.divide(by[ours], by[peer])) for by in speeds.values())
            print(f"| {ours} / {peer} |", " | ".join(f"{ratio:.2f}x" for ratio in ratios), "|")


def main() -> None:
    arguments = _parse_arguments()
    speeds = _time_all(arguments)
    _print_table(speeds, arguments.engines)
    if arguments.json:
        arguments.json.write_text(json.dumps(speeds, indent=2))


if __name__ == "__main__":
    main()
