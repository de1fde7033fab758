from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jquant_kernels
from jquant.errors import InputError
from jquant.loading.conversion import abstract_model, converted_layers
from jquant.loading.opening import ModelSource, open_source
from jquant.models import Transformer
from jquant.nn.dense import Matrix
from jquant.nn.inspection import verify_kernels
from jquant.nn.layer import layers
from jquant.quantization.schemes import Scheme, resolve_scheme

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    source: ModelSource,
    *,
    quantize: str | Scheme | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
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
        dtype: that of the arithmetic; by default float32 on CPU and bfloat16 on GPU and TPU.
        backend: "auto", "cpu", "gpu", "tpu" or "reference". A model for an absent device can be traced and lowered
            for it, and runs in plain XLA here.
        config: for a state dict: a transformers config, its JSON as a dict, or the folder or Hub name that has it.
        round_activations: whether CPU kernels may round activations to int8 in small groups. Rounding that a
            checkpoint declares is part of the model, and always applied.
        progress: whether to draw a progress bar on stderr; by default, if that is a terminal.
    """
    scheme = resolve_scheme(quantize)
    name = jquant_kernels.resolve_backend(backend)
    arithmetic = float_dtype(("bfloat16" if name in ("gpu", "tpu") else "float32") if dtype is None else dtype)
    opened = open_source(
        source, config=config, needs_floats=quantize is not None, revision=revision, subfolder=subfolder, token=token
    )
    model = abstract_model(opened, arithmetic, name)
    targets = dict(layers(model))
    for ready in converted_layers(targets, opened, scheme, progress=progress):
        layer = targets[ready.path]
        layer.assign(ready.linear.weight, ready.linear.bias, backend=name)
        if isinstance(layer, Matrix) and layer.is_quantized:
            layer.activations = "float" if ready.activations == "auto" and not round_activations else ready.activations
        # Or this layer's host copy would outlive the reading of the next.
        del ready
    verify_kernels(model, arithmetic)
    return model


def float_dtype(dtype: DTypeLike) -> np.dtype:
    for name in _DTYPES:
        if dtype in (name, getattr(jnp, name), jnp.dtype(name).type):
            return jnp.dtype(name)
    raise InputError(f"dtype is {dtype!r}; use {', '.join(_DTYPES)}. To quantize the weights, pass `quantize`.")
