"""Each system behind one interface: greedy generation that reports its tokens as they come."""

import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np

# Called with the newest tokens of the first row, once every row has them.
Report: TypeAlias = Callable[[list[int]], None]
# Takes prompts [B, T] and the exact number of tokens to add.
Engine: TypeAlias = Callable[[np.ndarray, int, Report], None]


def jquant_engine(scheme: str, folder: Path, scratch: Path, threads: int) -> Engine:
    os.environ.update(JQUANT_NUM_THREADS=str(threads), JAX_PLATFORMS="cpu")
    import jquant

    model = jquant.load(folder, quantize=scheme, progress=False)

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        for tokens in jquant.stream(model, prompts, max_new_tokens=count, min_new_tokens=count, do_sample=False):
            report(tokens[0].tolist())

    return generate


def ctranslate2_engine(folder: Path, scratch: Path, threads: int) -> Engine:
    import ctranslate2
    import transformers

    converted = scratch / "ctranslate2-int8"
    if not converted.exists():
        partial = scratch / "ctranslate2-partial"
        ctranslate2.converters.TransformersConverter(str(folder)).convert(str(partial), quantization="int8", force=True)
        partial.rename(converted)
    generator = ctranslate2.Generator(str(converted), compute_type="int8", intra_threads=threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def generate(prompts: np.ndarray, count: int, report: Report) -> None:
        generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(row) for row in prompts.tolist()],
            max_length=count,
            min_length=count,
            include_prompt_in_result=False,
            callback=lambda step: report([step.token_id]) if step.batch_id == 0 else None,
        )

    return generate


def llama_cpp_engine(scheme: str, folder: Path, scratch: Path, threads: int) -> Engine:
    import llama_cpp

    from benchmarks.cpu.gguf_file import quantized_gguf

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    path = quantized_gguf(folder, scratch, scheme)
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

    return generate


ENGINES: dict[str, Callable[[Path, Path, int], Engine]] = {
    "jquant int4": functools.partial(jquant_engine, "int4"),
    "llama.cpp Q4_0": functools.partial(llama_cpp_engine, "Q4_0"),
    "jquant int8": functools.partial(jquant_engine, "int8"),
    "llama.cpp Q8_0": functools.partial(llama_cpp_engine, "Q8_0"),
    "CTranslate2 int8": ctranslate2_engine,
}
