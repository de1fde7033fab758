"""Beam search in encoder-decoders, for a fixed number of tokens."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.cpu.contest import Data, Sample, Setting, Work
from benchmarks.cpu.files import checkpoint, read_tokenizer
from benchmarks.cpu.texts import paragraphs

type Searcher = Callable[[np.ndarray, BeamSearch], list[list[int]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BeamSearch(Work):
    """Summaries of `rows` sources of `length` tokens, in `count` tokens each. The time includes the encoder's."""

    needs: tuple[Data, ...] = ("text",)
    tokenizer: str
    prefix: str = ""
    rows: int = 1
    length: int = 200
    count: int = 50
    beams: int = 4
    no_repeat_ngram_size: int = 0

    def measure(self, engine: Searcher, setting: Setting) -> Sample:
        tokenizer = read_tokenizer(checkpoint(self.tokenizer))
        tokenizer.enable_truncation(self.length)
        # Every word is at least one token.
        texts = [self.prefix + text for text in paragraphs(setting.text) if len(text.split()) >= self.length]
        sources = np.array([tokenizer.encode(text).ids for text in texts[: self.rows]], np.int32)
        start = time.perf_counter()
        results = engine(sources, self)
        seconds = time.perf_counter() - start
        if (counts := [len(tokens) for tokens in results]) != [self.count] * self.rows:
            raise RuntimeError(f"{counts} tokens came instead of {self.count} for each of {self.rows} sources")
        return Sample(figures={"s": seconds}, output=tokenizer.decode(results[0][:16]))


def jquant_searcher(folder: Path, threads: int) -> Searcher:
    import jquant

    model = jquant.load(folder, progress=False)

    def search(sources: np.ndarray, work: BeamSearch) -> list[list[int]]:
        generated = jquant.generate(
            model,
            sources,
            num_beams=work.beams,
            min_new_tokens=work.count,
            max_new_tokens=work.count,
            no_repeat_ngram_size=work.no_repeat_ngram_size,
        )
        return np.asarray(generated.sequences)[:, 1:].tolist()

    return search


def ctranslate2_searcher(folder: Path, threads: int) -> Searcher:
    import ctranslate2

    translator = ctranslate2.Translator(str(folder), compute_type="int8", intra_threads=threads)
    tokenizer = read_tokenizer(folder)

    def search(sources: np.ndarray, work: BeamSearch) -> list[list[int]]:
        results = translator.translate_batch(
            [list(map(tokenizer.id_to_token, row)) for row in sources.tolist()],
            beam_size=work.beams,
            min_decoding_length=work.count,
            max_decoding_length=work.count,
            no_repeat_ngram_size=work.no_repeat_ngram_size,
        )
        return [list(map(tokenizer.token_to_id, result.hypotheses[0])) for result in results]

    return search
