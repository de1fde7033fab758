"""Picks the pipeline that a model's spec and files call for."""

import os
from typing import Any

from jquant import specs
from jquant.checkpoints.configs import load_tokenizer
from jquant.checkpoints.files import Files
from jquant.errors import InputError
from jquant.loading.load import load
from jquant.models import Transformer
from jquant.pipelines.base import Pipeline, check_count
from jquant.pipelines.encoders.answers import QuestionAnswering
from jquant.pipelines.encoders.classification import Classification, Ranking
from jquant.pipelines.encoders.embedding import Embedding
from jquant.pipelines.encoders.masks import MaskFilling
from jquant.pipelines.encoders.token_labels import TokenLabelling
from jquant.pipelines.speech.ctc import FrameTranscription
from jquant.pipelines.speech.windows import WindowTranscription
from jquant.pipelines.text.generation import TextGeneration
from jquant.pipelines.text.languages import needs_languages

# The Hub's names.
TASKS = (
    "text-generation",
    "translation",
    "summarization",
    "automatic-speech-recognition",
    "feature-extraction",
    "text-classification",
    "text-ranking",
    "token-classification",
    "question-answering",
    "fill-mask",
)


def pipeline(
    source: Any,
    task: str | None = None,
    *,
    tokenizer: Any = None,
    batch_size: int = 32,
    progress: bool | None = None,
    token: str | bool | None = None,
    **load_options: Any,
) -> Any:
    """A callable that takes text or audio and gives text, vectors or labels, for one item or a list.

    Args:
        source: whatever `jquant.load` takes, or a model that it returned.
        task: one of `TASKS`. By default, the one that the model's head and files are made for.
        tokenizer: a transformers tokenizer, or its Hub name or folder, in place of the checkpoint's.
        batch_size: the most items that run together.
        load_options: those of `jquant.load`.
    """
    if source in TASKS and "model" in load_options:
        raise InputError(f"The model comes first: pipeline({load_options['model']!r:.60}, {source!r}).")
    if task is not None and task not in TASKS:
        raise InputError(f"There is no task {task!r}. The tasks are {', '.join(TASKS)}.")
    check_count("batch_size", batch_size)
    if isinstance(source, Transformer):
        if load_options:
            raise InputError(f"The model is already loaded; pass {', '.join(load_options)} to jquant.load instead.")
        model = source
    else:
        model = load(source, progress=progress, token=token, **load_options)
    origin, files = model.origin, None
    if origin.source is not None:
        files = Files.locate(origin.source, revision=origin.revision, subfolder=origin.subfolder, token=token)
    possible = _possible_tasks(model.spec)
    if not possible:
        raise InputError("This speech model has no head that gives text; use a checkpoint trained for transcription.")
    if task is not None and task not in possible:
        raise InputError(f"This model cannot do {task}. It can do {', '.join(possible)}.")
    if tokenizer is None and files is None:
        raise InputError("This model came from no folder or repository, so pass its `tokenizer`.")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(Files.locate(tokenizer, token=token))
    elif tokenizer is None and files is not None:
        tokenizer = load_tokenizer(files)
    task = task or _default_task(list(possible), files, tokenizer)
    return possible[task](
        model=model, tokenizer=tokenizer, files=files, task=task, batch_size=batch_size, progress=progress
    )


def _possible_tasks(spec: specs.ModelSpec) -> dict[str, type[Pipeline]]:
    """The likeliest comes first."""
    if spec.encoder is not None and not isinstance(spec.encoder.frontend, specs.Tokens):
        match spec.head:
            case specs.LanguageHead():
                return {"automatic-speech-recognition": WindowTranscription}
            case specs.Classifier(pooling=None):
                return {"automatic-speech-recognition": FrameTranscription}
        return {}
    tasks: dict[str, type[Pipeline]] = {}
    match spec.head:
        case specs.LanguageHead() if spec.decoder is None:
            tasks = {"fill-mask": MaskFilling}
        case specs.LanguageHead() if spec.encoder is None:
            tasks = {"text-generation": TextGeneration}
        case specs.LanguageHead():
            tasks = dict.fromkeys(("text-generation", "translation", "summarization"), TextGeneration)
        case specs.Classifier(pooling=None):
            tasks = {"token-classification": TokenLabelling}
        case specs.Classifier(num_labels=1):
            tasks = {"text-ranking": Ranking, "text-classification": Classification}
        case specs.Classifier():
            tasks = {"text-classification": Classification}
        case specs.Spans():
            tasks = {"question-answering": QuestionAnswering}
    return tasks | {"feature-extraction": Embedding}


def _default_task(possible: list[str], files: Files | None, tokenizer: Any) -> str:
    modules = [] if files is None else files.read_json("modules.json", list) or []
    # Rerankers list their modules too, but pool nothing.
    if "feature-extraction" in possible and len(modules) > 1:
        return "feature-extraction"
    return "translation" if "translation" in possible and needs_languages(tokenizer) else possible[0]
