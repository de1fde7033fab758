"""Writes a model, or streams a checkpoint, into jquant's own format."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jquant.checkpoints.linear import Linear
from jquant.checkpoints.saved.companions import companion_files
from jquant.checkpoints.saved.writer import SHARD_BYTES, ReadyLayer, write_folder
from jquant.errors import ModelNotFoundError, SaveError
from jquant.loading.conversion import abstract_model, converted_layers
from jquant.loading.load import checked_scheme, float_dtype, load
from jquant.loading.opening import Location, ModelSource, open_source, origin_files
from jquant.loading.smoothing import smoothing
from jquant.models import Origin, Transformer
from jquant.nn.dense import Matrix
from jquant.nn.layer import layers
from jquant.quantization import SchemeLike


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
    expected = Transformer(model.spec, dtype=model.dtype, backend=model.backend)
    if changed := _variable_paths(model) ^ _variable_paths(expected):
        raise SaveError(f"The model differs from its spec at {min(changed)}, which would be lost; merge or undo that.")
    if files_from is not False and not isinstance(files_from, str | os.PathLike | None):
        raise SaveError(f"files_from is {files_from!r}; use a folder, a Hub name or False.")
    origin = model.origin if files_from is None else Origin(source=os.fspath(files_from) if files_from else None)
    try:
        companions = _companions(origin, token, ())
    except ModelNotFoundError as error:
        raise SaveError(
            f"The model's tokenizer files cannot be reached; pass files_from=FOLDER, or False to do without. {error}"
        ) from error
    if files_from and companions.keys() <= {"config.json", "generation_config.json"}:
        raise SaveError(f"{files_from} has no tokenizer or processor files; pass files_from=False to do without.")
    write_folder(
        _target(folder),
        model.spec,
        model.origin,
        _exported(model),
        companions,
        overwrite=overwrite,
        shard_bytes=shard_bytes,
    )


def convert(
    source: ModelSource,
    folder: Location,
    *,
    quantize: SchemeLike | None = None,
    calibration: Any = None,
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
    """Does what `load` and `save` do, holding only one layer and two shards at a time. Gives the files it wrote.

    Args:
        calibration: as for `load`. This alone needs the whole float model in memory.
        dtype: that in which to store the matrices that stay float. By default, the checkpoint's.
        activation_scales: a SmoothQuant file of each layer's input ranges, to smooth the model with first.
        copy_files: more of the source's files to carry along.
    """
    scheme, stored = checked_scheme(quantize, calibration), None if dtype is None else float_dtype(dtype)
    needs_floats = quantize is not None or activation_scales is not None
    where: dict[str, Any] = {"config": config, "revision": revision, "subfolder": subfolder, "token": token}
    opened = open_source(source, needs_floats=needs_floats, **where)
    companions = _companions(opened.origin, token, [copy_files] if isinstance(copy_files, str) else copy_files)

    def ready() -> Iterator[ReadyLayer]:
        if calibration is None:
            model = abstract_model(opened, np.dtype(np.float32), "reference")
            found = converted_layers(model, opened, scheme, smoothing(activation_scales, model, opened), progress)
        else:
            data = {"calibration": calibration, "activation_scales": activation_scales}
            found = _exported(load(source, quantize=scheme, progress=progress, **data, **where))
        for layer in found:
            yield layer if stored is None else dataclasses.replace(layer, linear=_cast(layer.linear, stored))

    return write_folder(
        _target(folder), opened.spec, opened.origin, ready(), companions, overwrite=overwrite, shard_bytes=shard_bytes
    )


def _exported(model: Transformer) -> Iterator[ReadyLayer]:
    for path, layer in layers(model):
        yield ReadyLayer(
            path, Linear(path, *layer.export()), layer.activations if isinstance(layer, Matrix) else "auto"
        )


def _target(folder: Location) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise SaveError(f"Expected a folder to save to, not {folder!r:.80}.")
    return Path(folder).expanduser().absolute()


def _variable_paths(model: Transformer) -> set[str]:
    return {".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(model))}


def _companions(origin: Origin, token: str | bool | None, extra: Sequence[str]) -> dict[str, Path]:
    if (files := origin_files(origin, token)) is not None:
        return companion_files(files, extra)
    if extra:
        raise SaveError(f"The model has no folder or repository to copy {extra[0]} from.")
    return {}


def _cast(linear: Linear, dtype: np.dtype) -> Linear:
    """Vectors keep their precision: they are small, and a norm that adds one needs it."""
    if not isinstance(linear.weight, np.ndarray) or linear.weight.ndim == 1 or linear.weight.dtype == dtype:
        return linear
    with np.errstate(over="ignore"):
        weight = linear.weight.astype(dtype)
    if np.isinf(weight).sum() > np.isinf(linear.weight).sum():
        raise SaveError(f"{linear.name} has weights beyond the range of {dtype}; use bfloat16 or float32.")
    return dataclasses.replace(linear, weight=weight)
