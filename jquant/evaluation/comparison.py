"""Compares versions of one model, with one of them in memory at a time."""

import functools
import gc
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax

import jquant_kernels
from jquant.checkpoints.configs import read_config
from jquant.checkpoints.files import Files
from jquant.errors import InputError, SchemeError
from jquant.evaluation.batches import Batch
from jquant.evaluation.fidelity import Baseline, Fidelity
from jquant.evaluation.layers import layer_errors
from jquant.evaluation.report import Report, Result
from jquant.evaluation.speed import measure_speed
from jquant.loading.load import checked_scheme, load
from jquant.models import Transformer
from jquant.nn.layer import layers as named_layers
from jquant.nn.layer import weight_bytes
from jquant.quantization import SchemeLike
from jquant.sharding import MeshLike

# A scheme or its name, "none" for no quantization, or the folder or Hub name of a quantized checkpoint.
type Version = str | os.PathLike[str] | SchemeLike

_UNQUANTIZED = "none"


class Data(Protocol):
    def batch(self, model: Transformer) -> Batch:
        """Examples for a teacher-forced pass."""

    def scores(self, model: Transformer) -> dict[str, float]:
        """The task's own measures of what the model writes."""


def evaluate(
    source: str | os.PathLike[str],
    data: Data,
    schemes: Sequence[str | os.PathLike[str]] | Mapping[str, Version] = (),
    *,
    calibration: Any = None,
    layers: bool = False,
    speed: bool = True,
    batch_size: int = 1,
    dtype: str | None = None,
    backend: str = "auto",
    mesh: MeshLike | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> Report:
    """Measures a model in float32, and each of the schemes against it.

    Args:
        data: a `Text`, `Translation` or `Speech`.
        schemes: short names, "none", or folders and Hub names of quantized checkpoints; or a dict from labels to
            those and to `Scheme` objects.
        calibration: given to `jquant.load` with each scheme.
        layers: whether to measure each layer's error, which keeps the float model in memory throughout.
        dtype: that of the schemes' arithmetic.
        mesh: the devices that each version is spread over, as for `jquant.load`.
    """
    if batch_size < 1:
        raise InputError(f"The batch size is {batch_size}; it must be at least 1.")
    versions = _labelled(schemes)
    if layers and not versions:
        raise InputError("Layer errors are those of a scheme against the float model; name a scheme.")
    # Before any long work, so that a mistyped name fails at once.
    arguments = {name: _arguments(version, source, revision, calibration) for name, version in versions.items()}
    if calibration is not None and not any("quantize" in given for given in arguments.values()):
        raise InputError("There is calibration data, but no scheme to calibrate; name one.")
    if isinstance(calibration, str | os.PathLike) and not Path(calibration).is_file():
        raise InputError(f"There is no calibration file {calibration}.")
    resolved = jquant_kernels.resolve_backend(backend)
    # Accelerator kernels multiply in 16 bits, and plain XLA is asked for all 32.
    exact = "reference" if versions and resolved != "cpu" else resolved
    timed_load = functools.partial(_timed_load, mesh=mesh, progress=progress)
    reference: Transformer | None
    reference, seconds = timed_load(source, revision=revision, backend=exact, dtype="float32" if versions else dtype)
    is_quantized = any(layer.is_quantized for _, layer in named_layers(reference))
    if is_quantized and versions:
        raise InputError(f"{source} is already quantized. Name the float model, and give this one as a scheme.")
    batches = data.batch(reference).split(batch_size)
    baseline = Baseline(reference, batches, progress=progress)

    def measure(name: str, model: Transformer, load_seconds: float, fidelity: Fidelity) -> Result:
        return Result(
            name=name,
            weight_bytes=weight_bytes(model),
            load_seconds=load_seconds,
            fidelity=fidelity,
            scores=data.scores(model),
            speed=measure_speed(model, batches[0]) if speed else None,
            layers=layer_errors(reference, model, batches, progress=progress)
            if reference is not None and reference is not model
            else (),
        )

    name = "as saved" if is_quantized else reference.dtype.name
    results = [measure(name, reference, seconds, baseline.fidelity)]
    reference = reference if layers else None
    for name, given in arguments.items():
        # Modules refer to each other, so only the collector frees the last model's weights.
        gc.collect()
        model, seconds = timed_load(**given, backend=backend, dtype=dtype)
        results.append(measure(name, model, seconds, baseline.compare(model)))
        del model
    return Report(model=str(source), device=jax.devices()[0].device_kind, results=tuple(results))


def _labelled(schemes: Sequence[str | os.PathLike[str]] | Mapping[str, Version]) -> Mapping[str, Version]:
    if isinstance(schemes, Mapping):
        return schemes
    if isinstance(schemes, str) or not all(isinstance(scheme, str | os.PathLike) for scheme in schemes):
        raise InputError("schemes must be a list of names and folders, or a dict from labels to schemes.")
    return {os.fspath(scheme): scheme for scheme in schemes}


def _arguments(version: Version, source: Any, revision: str | None, calibration: Any) -> dict[str, Any]:
    """What `load` needs for a version. A scheme's name wins over a folder of that name, which `./name` selects."""
    if version == _UNQUANTIZED:
        return {"source": source, "revision": revision}
    if isinstance(version, os.PathLike) or (isinstance(version, str) and "/" in version):
        read_config(Files.locate(version))
        return {"source": version}
    try:
        checked_scheme(version, calibration)
    except SchemeError:
        if isinstance(version, str) and version and Path(version).is_dir():
            return {"source": version}
        raise
    return {"source": source, "revision": revision, "quantize": version, "calibration": calibration}


def _timed_load(source: Any, **options: Any) -> tuple[Transformer, float]:
    start = time.perf_counter()
    model = jax.block_until_ready(load(source, **options))
    return model, time.perf_counter() - start
