"""Mean-pooled vectors for texts of mixed lengths. The time includes tokenizing and pooling."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.cpu.contest import Data, Sample, Setting, Work
from benchmarks.cpu.files import read_tokenizer
from benchmarks.cpu.texts import mixed_texts

type Embedder = Callable[[list[str]], np.ndarray]
# The peers get length-sorted batches of at most this many tokens, padding included.
_PEER_TOKENS = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedding(Work):
    needs: tuple[Data, ...] = ("text",)
    count: int
    per_call: int

    def measure(self, engine: Embedder, setting: Setting) -> Sample:
        texts = mixed_texts(setting.text, self.count)
        start = time.perf_counter()
        vectors = np.concatenate([engine(texts[at : at + self.per_call]) for at in range(0, self.count, self.per_call)])
        seconds = time.perf_counter() - start
        first, *others = vectors[:5] / np.linalg.norm(vectors[:5], axis=1, keepdims=True)
        output = "cosines " + " ".join(f"{first @ other:.2f}" for other in others)
        return Sample(figures={"texts/s": len(vectors) / seconds}, output=output)


def jquant_embedder(folder: Path, threads: int) -> Embedder:
    import jquant

    return jquant.pipeline(folder, "feature-extraction", progress=False)


def ctranslate2_embedder(folder: Path, threads: int) -> Embedder:
    import ctranslate2

    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)
    return _in_sorted_batches(folder, lambda rows: np.asarray(encoder.forward_batch(rows).last_hidden_state))


def onnxruntime_embedder(folder: Path, threads: int) -> Embedder:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])

    def encode(rows: list[list[int]]) -> np.ndarray:
        mask = np.arange(len(rows[0])) < np.array([[len(row)] for row in rows])
        ids = np.zeros(mask.shape, np.int32)
        ids[mask] = np.concatenate(rows)
        return session.run(None, {"ids": ids, "types": np.zeros_like(ids), "mask": mask.astype(np.int32)})[0]

    return _in_sorted_batches(folder, encode)


def _in_sorted_batches(folder: Path, encode: Callable[[list[list[int]]], np.ndarray]) -> Embedder:
    """`encode` takes rows of ids, the longest first, and gives their states `[B, T, D]`."""
    tokenizer = read_tokenizer(folder)

    def embed(texts: list[str]) -> np.ndarray:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        waiting, vectors = sorted(range(len(rows)), key=lambda index: -len(rows[index])), {}
        while waiting:
            size = max(_PEER_TOKENS // len(rows[waiting[0]]), 1)
            batch, waiting = waiting[:size], waiting[size:]
            for index, states in zip(batch, encode([rows[index] for index in batch]), strict=True):
                vectors[index] = states[: len(rows[index])].mean(0)
        return np.stack([vectors[index] for index in range(len(rows))])

    return embed
