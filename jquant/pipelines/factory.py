import os
from typing import Any

from jquant.checkpoints.configs import load_tokenizer
from jquant.checkpoints.files import Files
from jquant.loading import load
from jquant.pipelines.text_generation import TextGeneration


def pipeline(source: str | os.PathLike[str], **load_options: Any) -> TextGeneration:
    """Loads a model with its tokenizer. The options are those of `jquant.load`."""
    model = load(source, **load_options)
    where = {name: load_options.get(name) for name in ("revision", "subfolder", "token")}
    return TextGeneration(model, load_tokenizer(Files.locate(source, **where)))
