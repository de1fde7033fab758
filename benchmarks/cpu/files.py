"""Checkpoints, and what each system converts them into. Converted files are made once and kept."""

import functools
import shutil
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.cpu.contest import Setting

_WANTED = ["*.json", "model*.safetensors", "merges.txt", "vocab.txt", "spiece.model"]
# faster-whisper reads these beside the model, and the other engines find their tokenizer there too.
_COMPANIONS = ("tokenizer.json", "preprocessor_config.json")


@functools.cache
def checkpoint(model: str) -> Path:
    import huggingface_hub

    from jquant.checkpoints.timeouts import cap_hub_timeouts

    if Path(model).is_dir():
        return Path(model).resolve()
    cap_hub_timeouts()
    commit = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent.name
    patterns: dict[str, Any] = {"allow_patterns": _WANTED, "ignore_patterns": ["*/*/*", "onnx/*"]}
    return Path(huggingface_hub.snapshot_download(model, revision=commit, **patterns))


def original(model: str, setting: Setting) -> Path:
    return checkpoint(model)


def read_tokenizer(folder: Path) -> Any:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def folder_for(model: str, setting: Setting) -> Path:
    source = checkpoint(model)
    return setting.cache / f"{source.name}-{(source / 'config.json').stat().st_mtime_ns}"


def kept(target: Path, write: Callable[[Path], object]) -> Path:
    """`target`, which `write` makes under another name first, so that an interrupted run leaves no half of it."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            write(Path(scratch) / target.name)
            (Path(scratch) / target.name).rename(target)
    return target


def scheme_name(scheme: str) -> str:
    """Changes when the scheme's definition does, so that files of an older one are not timed."""
    from jquant.quantization import SCHEMES

    return f"jquant-{scheme}-{zlib.crc32(repr(SCHEMES.get(scheme)).encode()):08x}"


def jquant_files(scheme: str, model: str, setting: Setting) -> Path:
    """`scheme` is a short name or a float dtype."""
    import jquant

    options: dict[str, Any] = {"quantize" if scheme in jquant.quantization.SCHEMES else "dtype": scheme}
    target = folder_for(model, setting) / scheme_name(scheme)
    return kept(target, lambda folder: jquant.convert(checkpoint(model), folder, **options))


def ctranslate2_files(model: str, setting: Setting) -> Path:
    def write(folder: Path) -> None:
        import ctranslate2

        ctranslate2.converters.TransformersConverter(str(checkpoint(model))).convert(str(folder), quantization="int8")
        for name in _COMPANIONS:
            if (checkpoint(model) / name).exists():
                shutil.copyfile(checkpoint(model) / name, folder / name)

    return kept(folder_for(model, setting) / "ctranslate2-int8", write)
