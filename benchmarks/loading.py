"""Times loading and measures its peak memory, each in a fresh process with a warm disk cache. Linux only.

python benchmarks/loading.py                  # SmolLM2-360M, saved at int4
python benchmarks/loading.py --times 10       # and a random model ten times as large
"""

import dataclasses
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import typer

import jquant
from jquant import specs
from jquant.checkpoints.linear import Linear
from jquant.checkpoints.saved.writer import SHARD_BYTES, ReadyLayer, write_folder
from jquant.models import Origin
from jquant.nn.layer import layers
from jquant.nn.weights import HostWeight
from jquant_kernels import QArray


@dataclasses.dataclass(frozen=True)
class Measurement:
    seconds: float
    growth: int
    weight_bytes: int


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _load_once(folder: Path) -> Measurement:
    load = jquant.load
    # Imports are left out: JAX's start and the kernels' modules.
    jquant.nn.pack(QArray.from_codes(np.zeros((1, 32), np.uint8), np.ones((), np.float16), jquant.QFormat(bits=4)))
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _resident("VmRSS"), time.perf_counter()
    model = jax.block_until_ready(load(folder, progress=False))
    return Measurement(time.perf_counter() - start, _resident("VmHWM") - before, jquant.weight_bytes(model))


def measure(name: str, folder: Path, repeats: int) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = list(pool.map(_load_once, [folder] * repeats))
    seconds, growth, size = (
        statistics.median(r.seconds for r in runs),
        max(r.growth for r in runs),
        runs[0].weight_bytes,
    )
    print(
        f"{name}: {size / 1e6:,.0f} MB in {seconds:.2f} s ({seconds / size * 1e9:.2f} s/GB; "
        f"{min(r.seconds for r in runs):.2f} to {max(r.seconds for r in runs):.2f} s), "
        f"peak growth {growth / 1e6:,.0f} MB ({growth / size:.2f}x)"
    )


def write_random_model(like: jquant.Transformer, times: int, folder: Path) -> None:
    """A model in the formats of `like`, with `times` as many blocks and tokens, and random codes."""
    spec, rng = like.spec, np.random.default_rng(0)
    assert spec.decoder is not None and spec.vocabulary is not None
    vocabulary = specs.Vocabulary(size=times * spec.vocabulary.size, width=spec.vocabulary.width)
    spec = spec.replace(vocabulary=vocabulary, decoder=spec.decoder.replace(blocks=spec.decoder.blocks * times))
    first = {path: layer for path, layer in layers(like) if not re.search(r"blocks\.[1-9]", path)}
    exported = {path: layer.export() for path, layer in first.items()}

    def resized(weight: HostWeight, rows: int) -> HostWeight:
        if not isinstance(weight, QArray):
            return weight
        codes = np.frombuffer(rng.bytes(rows * weight.codes.shape[1]), np.uint8).reshape(rows, -1)
        scale, zero = jax.tree.map(lambda leaf: np.resize(leaf, (rows, leaf.shape[1])), (weight.scale, weight.zero))
        return dataclasses.replace(weight, codes=codes, scale=scale, zero=zero, shape=(rows, weight.shape[1]))

    def random_layers() -> Iterator[ReadyLayer]:
        for path, layer in layers(jquant.Transformer(spec, dtype=np.float32, backend="reference")):
            weight, bias = exported[re.sub(r"blocks\.\d+", "blocks.0", path)]
            yield ReadyLayer(path, Linear(path, resized(weight, layer.weight_shape[0]), bias), "auto")

    write_folder(folder, spec, Origin(), random_layers(), {}, overwrite=False, shard_bytes=SHARD_BYTES)


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    quantize: str = "int4",
    times: Annotated[list[int] | None, typer.Option(help="Also a random model this many times as large.")] = None,
    repeats: int = 3,
    keep: Annotated[Path | None, typer.Option(help="A folder in which to keep the models for the next run.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        saved = (keep or Path(scratch)) / f"{Path(model).name}-{quantize}"
        if not saved.exists():
            jquant.convert(model, saved, quantize=quantize)
        folders = [saved, *(saved.with_name(f"{saved.name}-random-x{factor}") for factor in times or ())]
        for factor, folder in zip(times or (), folders[1:], strict=True):
            if not folder.exists():
                write_random_model(jquant.load(saved), factor, folder)
        for folder in folders if repeats else ():
            measure(folder.name, folder, repeats)


if __name__ == "__main__":
    typer.run(main)
