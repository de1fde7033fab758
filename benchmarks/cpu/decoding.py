"""Generation that reports its tokens as they come, and each system behind that one interface."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.contest import Sample, Setting, Unit, Work
from benchmarks.cpu.files import checkpoint, read_tokenizer

# Called with the newest tokens of the first row, once every row has them.
type Report = Callable[[list[int]], None]
# Any working model continues a count, so an engine that was set up wrongly shows in its text.
COUNTING = ", ".join(map(str, range(1, 2000)))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """`generate` takes prompts `[B, T]` and the exact number of tokens to add."""

    generate: Callable[[np.ndarray, int, Report], None]
    weight_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding(Work):
    """With a `count` of 1, prompt tokens a second. Otherwise new tokens a second, from the first to the last.

    A prompt counts aloud, unless its tokens are `all_different`.
    """

    tokenizer: str
    all_different: bool = False
    rows: int = 1
    length: int = 16
    count: int

    def measure(self, engine: Decoder | Callable[[], Sample], setting: Setting) -> Sample:
        if not isinstance(engine, Decoder):
            # Such a system takes its turn beside decoders, but brings its own work.
            return engine()
        tokenizer = read_tokenizer(checkpoint(self.tokenizer))
        ids = range(tokenizer.get_vocab_size()) if self.all_different else tokenizer.encode(COUNTING).ids
        prompts = np.array(ids[: self.rows * self.length], np.int32).reshape(self.rows, -1)
        tokens: list[int] = []
        marks: list[tuple[int, float]] = []

        def report(new: list[int]) -> None:
            tokens.extend(new)
            marks.append((len(tokens), time.perf_counter()))

        start = time.perf_counter()
        engine.generate(prompts, self.count, report)
        if len(tokens) != self.count:
            raise RuntimeError(f"{len(tokens)} tokens came instead of {self.count}")
        (first_count, first_time), (_, last_time) = marks[0], marks[-1]
        figures: dict[Unit, float]
        if self.count == 1:
            figures = {"tokens/s": prompts.size / (last_time - start)}
        else:
            steps = (self.count - first_count) / (last_time - first_time)
            figures = {"tokens/s": self.rows * steps, "GB/s": steps * engine.weight_bytes / 1e9}
        return Sample(figures=figures, output=tokenizer.decode(tokens[:16]))


def jquant_decoder(folder: Path, threads: int, top_p: float | None = None) -> Decoder:
    import jquant

    model = jquant.load(folder, progress=False)
    sampling: dict[str, Any] = {} if top_p is None else {"top_p": top_p, "top_k": 0, "temperature": 1.0, "seed": 0}
    sampling["do_sample"] = top_p is not None

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        for tokens in jquant.stream(model, prompts, max_new_tokens=count, min_new_tokens=count, **sampling):
            report(tokens[0].tolist())

    # A layout that takes more room than the file earns nothing for reading it.
    stored = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return Decoder(generate, min(jquant.weight_bytes(model), stored))


def jquant_pipeline_decoder(folder: Path, threads: int) -> Decoder:
    import jquant

    pipeline, tokenizer = jquant.pipeline(folder, progress=False), read_tokenizer(folder)

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        (prompt,) = tokenizer.decode_batch(prompts.tolist())
        for piece in pipeline.stream(prompt, chat=False, max_new_tokens=count, min_new_tokens=count, do_sample=False):
            report(piece.tokens)

    return Decoder(generate, jquant.weight_bytes(pipeline.model))


def ctranslate2_decoder(folder: Path, threads: int, top_p: float | None = None) -> Decoder:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=threads)
    tokenizer = read_tokenizer(folder)
    sampling = {} if top_p is None else {"sampling_topp": top_p, "sampling_topk": 0}

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        generator.generate_batch(
            [list(map(tokenizer.id_to_token, row)) for row in prompts.tolist()],
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
            callback=lambda step: report([step.token_id]) if step.batch_id == 0 else None,
            **sampling,
        )

    return Decoder(generate, (folder / "model.bin").stat().st_size)


def llama_cpp_decoder(path: Path, threads: int) -> Decoder:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    @functools.cache
    def open_context(rows: int, length: int) -> tuple[object, object]:
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_seq_max, parameters.n_threads, parameters.n_threads_batch = rows, threads, threads
        parameters.n_ctx = parameters.n_batch = rows * -(-length // 256) * 256
        return llama_cpp.llama_init_from_model(model, parameters), llama_cpp.llama_batch_init(rows * length, 0, 1)

    def step(context: object, batch: llama_cpp.llama_batch, tokens: np.ndarray, start: int) -> np.ndarray:
        rows, width = tokens.shape
        batch.n_tokens = tokens.size
        for index, token in enumerate(tokens.ravel().tolist()):
            row, column = divmod(index, width)
            batch.token[index], batch.pos[index], batch.logits[index] = token, start + column, column == width - 1
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (rows, vocabulary)).argmax(1)[:, None]

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        context, batch = open_context(len(prompts), prompts.shape[1] + count)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        tokens, start = prompts, 0
        for _ in range(count):
            tokens, start = step(context, batch, tokens, start), start + tokens.shape[1]
            report(tokens[0].tolist())

    return Decoder(generate, path.stat().st_size)
