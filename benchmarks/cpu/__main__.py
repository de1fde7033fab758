"""Times every task beside its fastest peer, in turn, and prints the ratios beside their targets."""

import argparse
import dataclasses
import fnmatch
import json
import sys
import time
from pathlib import Path

import platformdirs

from benchmarks.cpu import report, turns
from benchmarks.cpu.contest import Row, Setting
from benchmarks.cpu.rows import DECODER, all_rows

_DATA = Path(__file__).parents[3] / "shared" / "data"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    add = parser.add_argument
    add("--rows", "--workloads", nargs="+", default=["*"], help="names or globs, such as decode/int4 or 'beams-*'")
    add("--list", action="store_true", help="only print the rows' names")
    add("--prepare", action="store_true", help="only convert the models and compile, which a later run then skips")
    add("--model", default=DECODER, help="the decoder, a Llama: Hub name or folder")
    add("--text", type=Path, default=_DATA / "wiki.test.raw", help="English prose, a paragraph a line")
    add("--audio", type=Path, default=_DATA / "librispeech-2412-153948-0000.flac", help="about 10 s of English speech")
    add("--cache", type=Path, default=platformdirs.user_cache_path("jquant") / "benchmarks", help="for prepared files")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, help="by default 3, and fewer for long works")
    add("--json", type=Path, help="also write every timing to this file")
    add("--plot", type=Path, help="also draw the ratios, as .png or .svg")
    return parser


def is_selected(row: Row, pattern: str) -> bool:
    return fnmatch.fnmatchcase(row.name, pattern) or fnmatch.fnmatchcase(row.work.name, pattern)


def main(words: list[str] | None = None) -> None:
    parser = _parser()
    arguments, start = parser.parse_args(words), time.perf_counter()
    rows = [row for row in all_rows(arguments.model) if any(is_selected(row, name) for name in arguments.rows)]
    if unknown := [name for name in arguments.rows if not any(is_selected(row, name) for row in rows)]:
        parser.error(f"no row is named {unknown[0]}; see --list")
    if arguments.list:
        print(*(row.name for row in rows), sep="\n")
        return
    if arguments.threads < 1 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--threads and --rounds must be 1 or more")
    for option in {option for row in rows for option in row.work.needs}:
        if not getattr(arguments, option).is_file():
            parser.error(f"there is no file {getattr(arguments, option)}; pass --{option}, or select other --rows")
    arguments.cache.mkdir(parents=True, exist_ok=True)
    setting = Setting(cache=arguments.cache, text=arguments.text, audio=arguments.audio, threads=arguments.threads)
    if arguments.prepare:
        list(turns.run(rows, setting, 0))
        return
    results = []
    print(report.HEADER)
    for row, samples in turns.run(rows, setting, arguments.rounds):
        results.append(report.result(row, samples))
        print(results[-1].markdown(), flush=True)
        # After every row, so that an interrupted run keeps what it has.
        if arguments.json:
            arguments.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
    if arguments.plot:
        report.plot(results, arguments.plot)
    print(f"The run took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
