"""The sentence-transformers files of a checkpoint, read as data: pooling, projections, limits and prompts."""

import dataclasses
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy

from jquant.checkpoints.shards import open_tensors
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.pipelines.encoders.reading import Reading

type Step = Callable[[np.ndarray], np.ndarray]

_ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: scipy.special.expit(x),
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * scipy.special.ndtr(x),
    "SiLU": lambda x: x * scipy.special.expit(x),
}
# Each takes the states `[T, D]` to pool and their positions `[T]`, counted from 1.
POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: np.average(states, axis=0, weights=positions),
    "lasttoken": lambda states, _: states[-1],
}
# Older files have a switch for each, and join the results in this order.
_POOLING_SWITCHES = dict(
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"),
        POOLINGS,
        strict=True,
    )
)
# Settings of the Transformer module that change its results.
_UNSUPPORTED_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True

    def __call__(self, states: np.ndarray, prompt_length: int) -> np.ndarray:
        start = 0 if self.include_prompt else min(prompt_length, len(states) - 1)
        positions = np.arange(start, len(states), dtype=np.float32) + 1
        return np.concatenate([POOLINGS[mode](states[start:], positions) for mode in self.modes])


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def read_modules(pipeline: Reading, width: int) -> tuple[Pooling, list[Step], int]:
    """The pooling, the steps that follow it and the width of their result. Without any files, a plain mean."""
    listed = _listed(pipeline)
    if not listed:
        return Pooling(), [], width
    kinds = [_kind(module["type"]) for module in listed]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise UnsupportedModelError(
            f"modules.json lists {', '.join(kinds)}. Embedding takes Transformer, Pooling, then Dense or Normalize."
        )
    pooling = _pooling(_module_config(pipeline, listed[1]["path"]))
    width *= len(pooling.modes)
    steps: list[Step] = []
    for kind, module in zip(kinds[2:], listed[2:], strict=True):
        step, width = (normalize, width) if kind == "Normalize" else _dense(pipeline, module["path"], width)
        steps.append(step)
    return pooling, steps, width


def transformer_settings(pipeline: Reading) -> dict[str, Any]:
    if not _listed(pipeline):
        return {}
    names = (f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta"))
    settings: dict[str, Any] = next(filter(None, map(pipeline.read_json, names)), {})
    if refused := [name for name in _UNSUPPORTED_SETTINGS if settings.get(name)]:
        raise UnsupportedModelError(f"The checkpoint sets {', '.join(refused)}, which is not implemented.")
    return settings


def length_limit(pipeline: Reading) -> int | None:
    """Where the checkpoint's own settings cut a text, as those of every sentence-transformers model do."""
    if not _listed(pipeline):
        return None
    own = transformer_settings(pipeline).get("max_seq_length") or pipeline.tokenizer.model_max_length
    limit = min(own, pipeline.max_length or pipeline.config.get("max_position_embeddings") or own)
    # A tokenizer without a limit has an enormous one.
    return int(limit) if limit < 2**31 else None


def score_activation(pipeline: Reading) -> Step:
    """What a reranker's logit passes through: a sigmoid, unless the checkpoint names something else."""
    name = (
        pipeline.read_json("config_sentence_transformers.json").get("activation_fn")
        or (pipeline.config.get("sentence_transformers") or {}).get("activation_fn")
        or pipeline.config.get("sbert_ce_default_activation_function")
    )
    return _activation(name or "torch.nn.Sigmoid")


def _listed(pipeline: Reading) -> list[dict[str, str]]:
    listed = pipeline.read_json("modules.json", list)
    for module in listed:
        if not (isinstance(module, dict) and all(isinstance(module.get(key), str) for key in ("type", "path"))):
            raise CheckpointError(f"Each entry of modules.json needs a type and a path, unlike {module!r:.80}.")
    return listed


def _kind(name: str) -> str:
    """A class of another package may do anything, whatever it is called."""
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _activation(name: str) -> Step:
    activation = _ACTIVATIONS.get(name.rpartition(".")[2]) if name.startswith("torch.") else None
    if activation is None:
        raise UnsupportedModelError(f"The activation {name} is not implemented; {', '.join(_ACTIVATIONS)} are.")
    return activation


def _module_config(pipeline: Reading, path: str) -> dict[str, Any]:
    config = pipeline.read_json(posixpath.join(path, "config.json"))
    if not config:
        raise CheckpointError(f"modules.json lists {path}, but there is no {path}/config.json; download it again.")
    return config


def _pooling(config: Mapping[str, Any]) -> Pooling:
    switches = {name.removeprefix("pooling_mode_") for name, on in config.items() if on and "pooling_mode_" in name}
    switched = [mode for name, mode in _POOLING_SWITCHES.items() if name in switches]
    named = config.get("pooling_mode") or [*switched, *(switches - _POOLING_SWITCHES.keys())] or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in POOLINGS]:
        raise UnsupportedModelError(f"The pooling {unknown[0]} is not implemented; {', '.join(POOLINGS)} are.")
    return Pooling(modes=modes, include_prompt=config.get("include_prompt", True))


def _dense(pipeline: Reading, path: str, width: int) -> tuple[Step, int]:
    assert pipeline.files is not None
    config = _module_config(pipeline, path)
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, "sentence_embedding"}:
        raise UnsupportedModelError(f"{path} works on something other than the sentence embedding.")
    activation = _activation(config.get("activation_function", "torch.nn.Tanh"))
    folder = dataclasses.replace(pipeline.files, subfolder=posixpath.join(pipeline.files.subfolder or "", path))
    tensors = {name: np.asarray(tensor.read(), np.float32) for name, tensor in open_tensors(folder).items()}
    size, has_residual = config.get("out_features", 0), config.get("use_residual", False)
    expected: dict[str, tuple[int, ...]] = {"linear.weight": (size, width)}
    expected |= {"linear.bias": (size,)} if config.get("bias", True) else {}
    expected |= {"residual.weight": (size, width)} if has_residual and size != width else {}
    if (shapes := {name: tensor.shape for name, tensor in tensors.items()}) != expected:
        raise CheckpointError(f"{path} holds {shapes}, but its config and the modules before it call for {expected}.")

    def dense(x: np.ndarray) -> np.ndarray:
        y = activation(x @ tensors["linear.weight"].T + tensors.get("linear.bias", 0))
        if not has_residual:
            return y
        return y + (x if size == width else x @ tensors["residual.weight"].T)

    return dense, size
