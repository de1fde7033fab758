"""Configs and tokenizers through transformers, which knows each family's defaults. No checkpoint's code is run."""

import fnmatch
import functools
import logging
from types import ModuleType
from typing import Any

from jquant.checkpoints.files import Files
from jquant.errors import CheckpointError, ModelNotFoundError

TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt"),
    *("tekken.json", "*.tiktoken", "spiece.model", "sentencepiece*.model", "spm.model", "*.spm"),
)


@functools.cache
def import_transformers() -> ModuleType:
    """Imports it late, since it takes seconds, and without its warning that models need PyTorch: ours do not."""
    logger = logging.getLogger("transformers")

    def keep(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger.addFilter(keep)
    import transformers

    logger.removeFilter(keep)
    return transformers


def read_config(files: Files) -> dict[str, Any]:
    config = files.read_json("config.json")
    if config is None:
        raise ModelNotFoundError(f"{files.source} has no config.json, so it is not a transformers checkpoint.")
    return config


def with_defaults(config: dict[str, Any], model_type: str) -> Any:
    """`config` as transformers' config object for `model_type`, with old spellings translated."""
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
    absent = CheckpointError(f"{files.source} has no tokenizer files, such as tokenizer.json.")
    if files.is_listed and not any(fnmatch.filter(files.names_in(""), glob) for glob in TOKENIZER_FILES):
        raise absent
    try:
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
