"""Writes a model, or streams a checkpoint, into jquant's own format."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jquant.checkpoints.files import Files
from jquant.checkpoints.linear import Linear
from jquant.checkpoints.saved.companions import companion_files
from jquant.checkpoints.saved.writer import SHARD_BYTES, ReadyLayer, write_folder
from jquant.checkpoints.staging import SaveError
from jquant.errors import ModelNotFoundError
from jquant.loading.conversion import abstract_model, converted_layers
from jquant.loading.load import float_dtype
from jquant.loading.opening import Location, ModelSource, open_source
from jquant.loading.smoothing import smoothing
from jquant.models import Origin, Transformer
from jquant.nn.dense import Matrix
from jquant.nn.layer import layers
from jquant.quantization.schemes import Scheme, resolve_scheme


def save(
    model: Transformer,
    folder: Location,
    *,
    overwrite: bool = False,
    files_from: Location | Literal[False] | None = None,
    token: str | bool | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes the model's present weights, with its tokenizer and settings, as a folder that loads on any backend.

    Args:
        overwrite: whether to replace a model that jquant saved there before. Other files are never replaced.
        files_from: the folder or Hub name that has the tokenizer and processor, or False for none. By default, where
            the model came from.
    """
    if not isinstance(model, Transformer):
        raise SaveError(f"jquant.save takes a model from jquant.load, not a {type(model).__name__}.")
    found = dict(layers(model))
    expected = Transformer(model.spec, dtype=model.dtype, backend=model.backend)
    if changed := _variable_paths(model) ^ _variable_paths(expected):
        raise SaveError(f"The model differs from its spec at {min(changed)}, which would be lost; merge or undo that.")
    origin = model.origin if files_from is None else Origin(source=os.fspath(files_from) if files_from else None)
    try:
        companions = _companions(origin, token, ())
    except ModelNotFoundError as error:
        raise SaveError(
            f"The model's tokenizer files cannot be reached; pass files_from=FOLDER, or False to do without. {error}"
        ) from error
    ready = (
        ReadyLayer(path, Linear(path, *layer.export()), layer.activations if isinstance(layer, Matrix) else "auto")
        for path, layer in found.items()
    )
    write_folder(
        _target(folder), model.spec, model.origin, ready, companions, overwrite=overwrite, shard_bytes=shard_bytes
    )


def convert(
    source: ModelSource,
    folder: Location,
    *,
    quantize: str | Scheme | None = None,
    dtype: DTypeLike | None = None,
    activation_scales: Location | None = None,
    copy_files: Sequence[str] = (),
    overwrite: bool = False,
    config: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    shard_bytes: int = SHARD_BYTES,
    progress: bool | None = None,
) -> list[Path]:
    """Does what `load` and `save` do, holding only one layer and one shard at a time. Gives the files it wrote.

    Args:
        dtype: that in which to store the matrices that stay float. By default, the checkpoint's.
        activation_scales: a SmoothQuant file of each layer's input ranges, to smooth the model with first.
        copy_files: more of the source's files to carry along.
    """
    scheme, stored = resolve_scheme(quantize), None if dtype is None else float_dtype(dtype)
    needs_floats = quantize is not None or activation_scales is not None
    opened = open_source(
        source, config=config, needs_floats=needs_floats, revision=revision, subfolder=subfolder, token=token
    )
    companions = _companions(opened.origin, token, [copy_files] if isinstance(copy_files, str) else copy_files)
    targets = dict(layers(abstract_model(opened, np.dtype(np.float32), "reference")))

    def ready() -> Iterator[ReadyLayer]:
        adjustments = None if activation_scales is None else smoothing(Path(activation_scales), targets, opened)
        for layer in converted_layers(targets, opened, scheme, adjustments=adjustments, progress=progress):
            yield layer if stored is None else dataclasses.replace(layer, linear=_cast(layer.linear, stored))

    return write_folder(
        _target(folder), opened.spec, opened.origin, ready(), companions, overwrite=overwrite, shard_bytes=shard_bytes
    )


def _target(folder: Location) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise SaveError(f"Expected a folder to save to, not {folder!r:.80}.")
    return Path(folder).expanduser().absolute()


def _variable_paths(model: Transformer) -> set[str]:
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model))}


def _companions(origin: Origin, token: str | bool | None, extra: Sequence[str]) -> dict[str, Path]:
    if origin.source is None:
        if extra:
            raise SaveError(f"The model has no folder or repository to copy {extra[0]} from.")
        return {}
    files = Files.locate(origin.source, revision=origin.revision, subfolder=origin.subfolder, token=token)
    return companion_files(files, extra)


def _cast(linear: Linear, dtype: np.dtype) -> Linear:
    """Vectors keep their precision: they are small, and a norm that adds one needs it."""
    if not isinstance(linear.weight, np.ndarray) or linear.weight.ndim == 1 or linear.weight.dtype == dtype:
        return linear
    with np.errstate(over="ignore"):
        weight = linear.weight.astype(dtype)
    if np.isinf(weight).sum() > np.isinf(linear.weight).sum():
        raise SaveError(f"{linear.name} has weights beyond the range of {dtype}; use bfloat16 or float32.")
    return dataclasses.replace(linear, weight=weight)
