"""Configs and tokenizers through transformers, which knows each family's defaults. No checkpoint's code is run."""

import dataclasses
import fnmatch
import functools
import hashlib
import importlib.metadata
import json
import logging
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from jquant.checkpoints import quick_config
from jquant.checkpoints.files import Files, reading
from jquant.errors import CheckpointError, ModelNotFoundError
from jquant_kernels.disk_cache import DiskCache

TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt"),
    *("tekken.json", "*.tiktoken", "spiece.model", "sentencepiece*.model", "spm.model", "*.spm"),
)
TOKENIZER_SETTINGS = (
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "chat_template.jinja", "chat_template.json"),
)
TEMPLATES_FOLDER = "additional_chat_templates"

_RECORDS = DiskCache("transformers")
_is_only_user = False


def own_transformers() -> None:
    """For a process in which only jquant uses transformers.

    It then imports no PyTorch, and is not imported at all for a config or tokenizer that is recorded on disk.
    """
    global _is_only_user
    _is_only_user = True


@functools.cache
def import_transformers() -> ModuleType:
    """Imports it late, since it takes seconds, and without its warning that models need PyTorch: ours do not."""
    logger = logging.getLogger("transformers")

    def keep(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    hides_torch = _is_only_user and "torch" not in sys.modules
    logger.addFilter(keep)
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers

        # It remembers the first answer.
        transformers.is_torch_available()
    finally:
        logger.removeFilter(keep)
        if hides_torch:
            del sys.modules["torch"]
    return transformers


def read_config(files: Files) -> dict[str, Any]:
    config = files.read_json("config.json")
    if config is None:
        raise ModelNotFoundError(f"{files.source} has no config.json, so it is not a transformers checkpoint.")
    return config


def with_defaults(config: dict[str, Any], model_type: str) -> Any:
    """`config` as transformers' config object for `model_type`, with old spellings translated."""
    make_real = functools.partial(_real_config, config, model_type)
    if not _is_only_user:
        return make_real()
    key = _record_key(quick_config, config, model_type)
    if (stored := _RECORDS.read(key)) is not None:
        return quick_config.QuickConfig(stored.decode(), make_real)
    _RECORDS.write(key, quick_config.record_of(real := make_real()).encode())
    return real


def _record_key(reader: ModuleType, *parts: Any) -> bytes:
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers", "jinja2")]
    return repr((versions, Path(reader.__file__ or "").read_bytes(), parts)).encode()


def _real_config(config: dict[str, Any], model_type: str) -> Any:
    try:
        return import_transformers().CONFIG_MAPPING[model_type].from_dict(dict(config))
    except Exception as error:
        # Each config class raises what it likes.
        raise CheckpointError(f"config.json is not a valid {model_type} config: {error}") from error


def generation_settings(generation: dict[str, Any] | None, config: dict[str, Any]) -> dict[str, Any]:
    """The content of generation_config.json, or else the settings that older checkpoints keep in config.json."""
    if generation is None:
        names = import_transformers().GenerationConfig().to_dict()
        merged = (text if isinstance(text := config.get("text_config"), dict) else {}) | config
        generation = {name: value for name, value in merged.items() if name in names}
    return {name: value for name, value in generation.items() if value is not None}


def load_tokenizer(files: Files) -> Any:
    """transformers' tokenizer, or after `own_transformers` a stand-in that is quicker to load and answers alike."""
    if not _is_only_user:
        return _load_real_tokenizer(files)
    from jquant.checkpoints import quick_tokenizer

    basis = _record_key(quick_tokenizer, files)
    key = basis + _tokenizer_content(files)
    if (stored := _RECORDS.read(key)) is not None:
        record = quick_tokenizer.Record(**json.loads(stored))
        return quick_tokenizer.QuickTokenizer(record, functools.partial(_load_real_tokenizer, files))
    tokenizer = _load_real_tokenizer(files)
    made = quick_tokenizer.Record.of(tokenizer, import_transformers().TokenizersBackend)
    if made is not None and key == basis + _tokenizer_content(files):
        _RECORDS.write(key, json.dumps(dataclasses.asdict(made)).encode())
    return tokenizer


def _tokenizer_content(files: Files) -> bytes:
    """That of a Hub repository is fixed by the commit in `files`."""
    if not files.is_folder:
        return b""
    patterns = (*TOKENIZER_FILES, *TOKENIZER_SETTINGS, "config.json")
    names = [name for name in files.names_in("") if any(fnmatch.fnmatch(name, glob) for glob in patterns)]
    content = b""
    for name in (*names, *files.names_in(TEMPLATES_FOLDER)):
        with reading(path := files.require(name)):
            content += name.encode() + hashlib.sha256(path.read_bytes()).digest()
    return content


def _load_real_tokenizer(files: Files) -> Any:
    absent = CheckpointError(f"{files.source} has no tokenizer files, such as tokenizer.json.")
    if files.is_listed and not any(fnmatch.filter(files.names_in(""), glob) for glob in TOKENIZER_FILES):
        raise absent
    try:
        with warnings.catch_warnings():
            # Marian's tokenizer asks for this package, and never uses it to tokenize.
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")
            tokenizer = import_transformers().AutoTokenizer.from_pretrained(
                files.source,
                revision=files.revision,
                subfolder=files.subfolder or "",
                token=files.token,
                trust_remote_code=False,
            )
    except Exception as error:
        raise CheckpointError(f"The tokenizer of {files.source} does not load: {error}") from error
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):
        raise absent
    return tokenizer
