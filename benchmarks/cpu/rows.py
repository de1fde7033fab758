"""Every row of the benchmark, with its targets."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cpu import beams, commands, decoding, encoders, scoring, speech
from benchmarks.cpu.bandwidth import memory_reader
from benchmarks.cpu.commands import CTRANSLATE2_CONVERTER, JQUANT, Command, command
from benchmarks.cpu.contest import Row, System
from benchmarks.cpu.decoding import Decoding
from benchmarks.cpu.files import ctranslate2_files, jquant_files, original
from benchmarks.cpu.gguf_file import gguf_files, random_gguf_files
from benchmarks.cpu.onnx_file import onnx_files
from benchmarks.cpu.random_models import IMPORTED, imported_files, random_jquant_files

DECODER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Those that need data give the formats of `int4`, `int2-rtn` and `w8a8`.
SCHEMES = ("int8", "w8a8", "w8a8-fp8", "fp8", "fp8-e5m2", "int4", "int4-rtn", "nf4", "mxfp4", "int3", "int2-rtn")
_T5, _BART = "google/flan-t5-base", "facebook/bart-large-cnn"
_BERT, _MINILM = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
_WHISPER = "openai/whisper-small"


def all_rows(decoder: str = DECODER) -> list[Row]:
    """Rows that share a system stand together, so that it is started once."""
    return [
        *_decoder_rows(decoder),
        *_format_rows(decoder),
        *_large_rows(decoder),
        *_beam_rows(),
        *_speech_rows(),
        *_encoder_rows(),
        *_command_rows(decoder),
    ]


def _jquant(model: str, scheme: str, start: Callable[[Path, int], Any], name: str = "jquant") -> System:
    return System(name=f"{name} {scheme}", model=model, files=partial(jquant_files, scheme), start=start)


def _ctranslate2(model: str, start: Callable[[Path, int], Any], name: str = "CTranslate2") -> System:
    return System(name=f"{name} int8", model=model, files=ctranslate2_files, start=start)


def _decoder_rows(model: str) -> Iterator[Row]:
    int4, int8 = (_jquant(model, scheme, decoding.jquant_decoder) for scheme in ("int4", "int8"))
    q4, q8 = (
        System(name=f"llama.cpp {kind}", model=model, files=partial(gguf_files, kind), start=decoding.llama_cpp_decoder)
        for kind in ("Q4_0", "Q8_0")
    )
    ct2 = _ctranslate2(model, decoding.ctranslate2_decoder)
    memory = System(name="reading memory", model=model, files=original, start=memory_reader)
    four = partial(Row, label="int4", ours=int4, against=(q4,), unit="tokens/s")
    eight = partial(Row, label="int8-llama.cpp", ours=int8, against=(q8,), unit="tokens/s")
    eight_ct2 = partial(eight, label="int8-ctranslate2", against=(ct2,))
    work = partial(Decoding, tokenizer=model)

    one = work(name="decode", title="Decode, batch 1", count=64)
    yield four(work=one, must=1.35, aim=2)
    yield eight(work=one, must=1.25)
    yield eight_ct2(work=one, must=4)
    yield eight(work=one, label="int8-limit", against=(memory,), unit="GB/s", aim=0.9)
    yield four(work=one, label="int4-limit", against=(memory,), unit="GB/s")
    yield four(work=one, label="pipeline", ours=_jquant(model, "int4", decoding.jquant_pipeline_decoder, "pipeline"))
    shell = partial(commands.jquant_command_decoder, one.count)
    yield four(work=one, label="command", ours=_jquant(model, "int4", shell, "command line"))
    long = work(name="decode-after-2048", title="Decode after 2,048 tokens", length=2048, count=48, rounds=2)
    yield four(work=long, must=2, aim=3)
    odd = work(name="decode-batch-5", title="Decode, batch 5", rows=5, count=24)
    yield four(work=odd)
    yield eight_ct2(work=odd)
    many = work(name="decode-batch-16", title="Decode, batch 16", rows=16, count=24)
    yield four(work=many, must=1.5, aim=2)
    yield eight(work=many)
    yield eight_ct2(work=many, must=3, aim=4)
    prefill = work(name="prefill-512", title="Prefill, 512 tokens", length=512, count=1)
    yield four(work=prefill, must=2, aim=3)
    yield eight(work=prefill)
    yield eight_ct2(work=prefill, must=1.3, aim=2)
    short = work(name="prefill-24", title="Prefill, 24 tokens", length=24, count=1)
    yield four(work=short)
    yield eight_ct2(work=short)
    ours = _jquant(model, "int8", partial(decoding.jquant_decoder, top_p=0.9), "jquant, sampling,")
    peer = _ctranslate2(model, partial(decoding.ctranslate2_decoder, top_p=0.9), "CTranslate2, sampling,")
    yield eight_ct2(work=work(name="sampling", title="Sampling, top-p 0.9", count=32), ours=ours, against=(peer,))
    ours = _jquant(model, "int8", scoring.jquant_scorer, "jquant.score")
    peer = _ctranslate2(model, scoring.ctranslate2_scorer, "CTranslate2, scoring,")
    scored = scoring.Scoring(name="scoring", title="Scoring, 512 tokens", tokenizer=model, length=512)
    yield eight_ct2(work=scored, ours=ours, against=(peer,))


def _format_rows(model: str) -> Iterator[Row]:
    ours = partial(_jquant, model, start=decoding.jquant_decoder)
    work = Decoding(name="imported", title="Imported 4-bit weights", tokenizer=model, count=64)
    for tool in IMPORTED:
        system = System(name=tool, model=model, files=partial(imported_files, tool), start=decoding.jquant_decoder)
        yield Row(work=work, label=tool, ours=system, against=(ours("int4"),), unit="GB/s", must=0.85, aim=1)
    work = Decoding(name="schemes", title="Decode by scheme", tokenizer=model, count=32, rounds=2)
    for scheme in (*SCHEMES, "bfloat16"):
        yield Row(work=work, label=scheme, ours=ours(scheme), against=(ours("float32"),), unit="tokens/s", must=1)


def _large_rows(tokenizer: str) -> Iterator[Row]:
    files = partial(random_jquant_files, "int4")
    for name, title in (("3b", "Random 3B"), ("experts", "Random 1.3B, 8 of 32 experts")):
        system = partial(System, model=f"random-{name}")
        ours = system(name="jquant int4", files=files, start=decoding.jquant_decoder)
        peer = system(name="llama.cpp Q4_0", files=random_gguf_files, start=decoding.llama_cpp_decoder)
        work = partial(Decoding, tokenizer=tokenizer, all_different=True)
        row = partial(Row, label="int4", ours=ours, against=(peer,), unit="tokens/s")
        yield row(work=work(name=f"{name}-decode", title=f"{title}, decode", count=16))
        yield row(work=work(name=f"{name}-prefill", title=f"{title}, prefill, 128 tokens", length=128, count=1))


def _beam_rows() -> Iterator[Row]:
    t5 = partial(beams.BeamSearch, tokenizer=_T5, prefix="summarize: ")
    for work in (
        t5(name="beams-t5", title="flan-t5-base, 4 beams"),
        t5(name="beams-t5-batch", title="flan-t5-base, 4 beams, 4 sources", rows=4, rounds=2),
        beams.BeamSearch(name="beams-bart", title="bart-large-cnn, 4 beams", tokenizer=_BART, no_repeat_ngram_size=3),
    ):
        ours = _jquant(work.tokenizer, "int8", beams.jquant_searcher)
        peer = _ctranslate2(work.tokenizer, beams.ctranslate2_searcher)
        yield Row(work=work, label="int8", ours=ours, against=(peer,), unit="s", must=1.5, aim=2)


def _speech_rows() -> Iterator[Row]:
    ours = _jquant(_WHISPER, "int8", speech.jquant_transcriber)
    peer = _ctranslate2(_WHISPER, speech.faster_whisper_transcriber, "faster-whisper")
    for work in (
        speech.Transcription(name="whisper", title="whisper-small, one clip"),
        speech.Transcription(name="whisper-beams", title="whisper-small, one clip, 5 beams", beams=5, rounds=2),
        speech.Transcription(name="whisper-long", title="whisper-small, the clip 4 times", repeats=4, rounds=1),
    ):
        yield Row(work=work, label="int8", ours=ours, against=(peer,), unit="s", must=1.5, aim=2)


def _encoder_rows() -> Iterator[Row]:
    for model, name, title, count in ((_BERT, "bert", "bert-base", 128), (_MINILM, "minilm", "all-MiniLM-L6-v2", 512)):
        onnx = System(name="onnxruntime int8", model=model, files=onnx_files, start=encoders.onnxruntime_embedder)
        peers = _ctranslate2(model, encoders.ctranslate2_embedder), onnx
        ours = _jquant(model, "int8", encoders.jquant_embedder)
        row = partial(Row, label="int8", ours=ours, against=peers, unit="texts/s")
        work = encoders.Embedding(name=name, title=f"{title}, {count} mixed texts", count=count, per_call=count)
        yield row(work=work, must=1.2, aim=2)
        yield row(work=encoders.Embedding(name=f"{name}-single", title=f"{title}, a text a call", count=48, per_call=1))


def _command_rows(model: str) -> Iterator[Row]:
    system = partial(System, model=model, files=original)
    start = command(*JQUANT, "convert", "{model}", "{out}", "--quantize", "int8")
    ours = system(name="jquant convert", start=start)
    start = command(*CTRANSLATE2_CONVERTER, "--model", "{model}", "--output_dir", "{out}", "--quantization", "int8")
    peer = system(name="ct2-transformers-converter", start=start)
    work = Command(name="convert", title="Converting to int8", rounds=1)
    yield Row(work=work, label="time", ours=ours, against=(peer,), unit="s", must=2, aim=4)
    yield Row(work=work, label="memory", ours=ours, against=(peer,), unit="MB", must=2, aim=4)

    timed = partial(Row, label="time", unit="s")
    ours = system(name="jquant --help", start=command(*JQUANT, "--help"))
    yield timed(work=Command(name="help", title="Printing help"), ours=ours, against=0.3, must=1)
    ours = _jquant(model, "int4", command(*commands.generate_arguments(4)), "jquant generate")
    work = Command(name="first-token", title="First token of a saved model", until="output")
    yield timed(work=work, ours=ours, against=4.0, must=1)
    ours = _jquant(_MINILM, "int8", command(*JQUANT, "embed", "{model}", "--file", "{texts}"), "jquant embed")
    work = Command(name="embed", title="all-MiniLM-L6-v2, 256 texts, whole process", needs=("text",), rounds=1)
    yield timed(work=work, ours=ours, against=())
    ours = _jquant(_WHISPER, "int8", command(*JQUANT, "transcribe", "{model}", "{audio}"), "jquant transcribe")
    work = Command(name="transcribe", title="whisper-small, one clip, whole process", needs=("audio",), rounds=1)
    yield timed(work=work, ours=ours, against=())
