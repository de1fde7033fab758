import json
import os

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

import jquant_kernels
from jquant.checkpoints.configs import read_config, read_generation_config
from jquant.checkpoints.files import Files
from jquant.checkpoints.tensors import open_tensors
from jquant.converters.registry import convert, find_family
from jquant.errors import InputError
from jquant.loading.conversion import converted_layers
from jquant.models import Origin, Transformer
from jquant.nn.dense import Matrix
from jquant.nn.layer import layers
from jquant.quantization.schemes import Scheme, resolve_scheme
from jquant_kernels import BackendName

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    source: str | os.PathLike[str],
    *,
    quantize: str | Scheme | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    round_activations: bool = True,
    progress: bool | None = None,
) -> Transformer:
    """Loads a transformers checkpoint from the Hub or a folder.

    Args:
        quantize: a scheme or its short name. None keeps the checkpoint's precision.
        dtype: that of the arithmetic; by default float32 on CPU and bfloat16 on GPU and TPU.
        backend: "auto", "cpu", "gpu", "tpu" or "reference". A model for an absent device can be traced and lowered
            for it, and runs in plain XLA here.
        round_activations: whether CPU kernels may round activations to int8 in small groups.
        progress: whether to draw a progress bar on stderr; by default, if that is a terminal.
    """
    scheme = resolve_scheme(quantize)
    if not round_activations:
        scheme = scheme.with_float_activations()
    name = jquant_kernels.resolve_backend(backend)
    arithmetic = _arithmetic_dtype(dtype, name)
    files = Files.locate(source, revision=revision, subfolder=subfolder, token=token)
    config = read_config(files)
    # Before the weights, so that an unsupported model is not downloaded.
    family, _ = find_family(config)
    origin = Origin(
        source=files.source,
        revision=revision,
        subfolder=subfolder,
        family=family.model_type,
        generation_json=json.dumps(read_generation_config(files, config), sort_keys=True),
    )
    conversion, tensors = convert(config, open_tensors(files))
    model = Transformer(conversion.spec, dtype=arithmetic, backend=name, origin=origin)
    targets = dict(layers(model))
    total = sum(int(np.prod(layer.weight_shape)) for layer in targets.values())
    disable = None if progress is None else not progress
    with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, leave=False, disable=disable) as bar:
        for path, linear in converted_layers(targets, conversion, tensors, scheme):
            layer = targets[path]
            layer.assign(linear.weight, linear.bias, backend=name)
            if isinstance(layer, Matrix) and (recipe := scheme.recipe(path, layer)):
                layer.activations = recipe.activations
            bar.update(int(np.prod(layer.weight_shape)))
    return model


def _arithmetic_dtype(dtype: DTypeLike | None, backend: BackendName) -> np.dtype:
    if dtype is None:
        return jnp.dtype("bfloat16" if backend in ("gpu", "tpu") else "float32")
    for name in _DTYPES:
        if dtype in (name, getattr(jnp, name), jnp.dtype(name).type):
            return jnp.dtype(name)
    raise InputError(f"dtype is {dtype!r}; use {', '.join(_DTYPES)}. To quantize the weights, pass `quantize`.")
