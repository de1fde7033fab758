"""The log-probability of each token of a text."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.cpu.contest import Sample, Setting, Work
from benchmarks.cpu.decoding import COUNTING
from benchmarks.cpu.files import checkpoint, read_tokenizer

# Scores every token but the first.
type Scorer = Callable[[list[int]], np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring(Work):
    tokenizer: str
    length: int

    def measure(self, engine: Scorer, setting: Setting) -> Sample:
        ids = read_tokenizer(checkpoint(self.tokenizer)).encode(COUNTING).ids[: self.length]
        start = time.perf_counter()
        logprobs = engine(ids)
        seconds = time.perf_counter() - start
        return Sample(figures={"tokens/s": len(logprobs) / seconds}, output=f"mean {logprobs.mean():.3f}")


def jquant_scorer(folder: Path, threads: int) -> Scorer:
    import jquant

    model = jquant.load(folder, progress=False)
    return lambda ids: jquant.score(model, [ids[:1]], [ids[1:]])[0].logprobs


def ctranslate2_scorer(folder: Path, threads: int) -> Scorer:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)
    tokenizer = read_tokenizer(folder)
    return lambda ids: np.array(generator.score_batch([list(map(tokenizer.id_to_token, ids))])[0].log_probs)
