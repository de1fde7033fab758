import math
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jquant_kernels
from jquant import quantization
from jquant.checkpoints.configs import load_tokenizer
from jquant.errors import InputError, SchemeError
from jquant.loading.conversion import abstract_model, checked_rules, converted_layers, source_modules
from jquant.loading.opening import Location, ModelSource, Opened, open_source, origin_files
from jquant.loading.smoothing import smoothing
from jquant.models import Transformer
from jquant.nn.dense import Matrix
from jquant.nn.inspection import verify_kernels
from jquant.nn.layer import layers
from jquant.quantization import Scheme, SchemeLike, read_calibration, resolve_scheme
from jquant.quantization.rounding import release_freed_memory
from jquant.sharding import MeshLike, place_modules, resolve_mesh

_CALIBRATION_LENGTH = 512
_DTYPES = ("float32", "bfloat16", "float16")


def load(
    source: ModelSource,
    *,
    quantize: SchemeLike | None = None,
    calibration: Any = None,
    activation_scales: Location | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: MeshLike | None = None,
    config: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    round_activations: bool = True,
    progress: bool | None = None,
) -> Transformer:
    """Loads a transformers checkpoint, float or quantized, or a model that jquant saved.

    Args:
        source: a Hub name, a folder, or a PyTorch model or state dict in memory.
        quantize: a scheme or its short name, for a float checkpoint. None keeps the checkpoint's precision.
        calibration: token ids `[samples, tokens]`, batches of the model's inputs, or a file of text. With it, the
            whole float model is held while it is quantized.
        activation_scales: a SmoothQuant file of each layer's input ranges, to smooth the model with first.
        dtype: that of the arithmetic; by default float32 on CPU and bfloat16 on GPU and TPU.
        backend: "auto", "cpu", "gpu", "tpu" or "reference". A model for an absent device can be traced and lowered
            for it, and runs in plain XLA here.
        mesh: devices to spread the model over: a `jax.sharding.Mesh`, or sizes such as `{"data": 2, "model": 4}` or
            "model=4". The axis "model" splits each matrix, "data" the batch, and "fsdp" the batch and the stored bytes.
        config: for a state dict: a transformers config, its JSON as a dict, or the folder or Hub name that has it.
        round_activations: whether CPU kernels may round activations, to 8 or 16 bits. Rounding that a
            checkpoint declares is part of the model, and always applied.
        progress: whether to draw a progress bar on stderr; by default, if that is a terminal.
    """
    scheme = checked_scheme(quantize, calibration)
    name, devices = jquant_kernels.resolve_backend(backend), resolve_mesh(mesh)
    arithmetic = float_dtype(("bfloat16" if name in ("gpu", "tpu") else "float32") if dtype is None else dtype)
    needs_floats = quantize is not None or activation_scales is not None
    opened = open_source(
        source, config=config, needs_floats=needs_floats, revision=revision, subfolder=subfolder, token=token
    )
    model = abstract_model(opened, arithmetic, name)
    targets = dict(layers(model))
    if scheme is not None and calibration is not None:
        sources = source_modules(checked_rules(targets, opened), opened)
        # Mistakes in the rules or in the text should not wait for the weights.
        scheme.recipes(model, sources)
        if isinstance(calibration, str | os.PathLike):
            calibration = _token_windows(calibration, opened, token)
    streamed = scheme if calibration is None else None
    if devices is not None and calibration is None:
        place_modules(model, devices)
    for ready in converted_layers(model, opened, streamed, smoothing(activation_scales, model, opened), progress):
        layer = targets[ready.path]
        if isinstance(layer, Matrix) and not isinstance(ready.linear.weight, np.ndarray):
            layer.activations = ready.activations
        if streamed is not None:
            release_freed_memory(math.prod(layer.weight_shape))
        layer.assign(ready.linear.weight, ready.linear.bias, backend=name)
        # Or this layer's host copy would outlive the reading of the next.
        del ready
    if scheme is not None and calibration is not None:
        model = quantization.quantize(model, scheme, calibration=calibration, sources=sources, progress=progress)
        model = model if devices is None else quantization.to(model, mesh=devices.mesh)
    for _, layer in () if round_activations else layers(model):
        if isinstance(layer, Matrix) and layer.is_quantized and layer.activations in jquant_kernels.OPTIONAL_ROUNDING:
            layer.activations = "float"
    if name in ("gpu", "tpu"):
        verify_kernels(model, arithmetic)
    return model


def checked_scheme(quantize: SchemeLike | None, calibration: Any) -> Scheme | None:
    if quantize is None:
        if calibration is not None:
            raise SchemeError("Calibration data guides a quantization scheme; name one, such as int4.")
        return None
    scheme = resolve_scheme(quantize)
    if calibration is None:
        scheme.check_data_free()
    return scheme


def _token_windows(text_file: Location, opened: Opened, token: str | bool | None) -> np.ndarray:
    if (files := origin_files(opened.origin, token)) is None:
        raise InputError("This model has no tokenizer to read a text file with; calibrate on token ids.")
    tokenizer, stacks = load_tokenizer(files), (opened.spec.encoder, opened.spec.decoder)
    length = min(_CALIBRATION_LENGTH, *(stack.max_length or _CALIBRATION_LENGTH for stack in stacks if stack))
    return read_calibration(text_file, lambda text: tokenizer(text, verbose=False)["input_ids"], length=length)


def float_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if dtype in (name, getattr(jnp, name), jnp.dtype(name).type):
            return jnp.dtype(name)
    raise InputError(f"dtype is {dtype!r}; use {', '.join(_DTYPES)}. To quantize the weights, pass `quantize`.")
