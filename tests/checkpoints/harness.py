"""Builds quantized checkpoints from float ones, and compares models' weights without running them."""

import copy
import functools
import json
import re

import jax
import numpy as np
import safetensors.numpy
import torch

from jquant.checkpoints.tensors import open_safetensors
from jquant.nn.layer import layers
from jquant.nn.weights import parts_of
from jquant_kernels import QArray
from tests import tiny
from tests.checkpoints.packers import PACKERS

_BLOCK_MATRIX = re.compile(r"\.(layers?|h|block)\.\d+\.(?!.*(relative|\.gate\.)).*weight$")


@functools.cache
def small_llama():
    """One block with biases and a tied head; leave both as they are."""
    config = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    model = tiny.build("LlamaForCausalLM", **tiny.LLAMA | config)
    return model, tiny.save(model)


def read_tensors(path):
    return {name: tensor.read() for name, tensor in open_safetensors(path).items()}


def write_tensors(path, tensors):
    safetensors.numpy.save_file({name: np.array(value, order="C") for name, value in tensors.items()}, path)


def rewritten(folder, change, **config):
    """A copy of a checkpoint with `change(tensors)` applied, whatever their dtypes."""
    folder = tiny.edited(folder, **config)
    (path,) = folder.glob("*.safetensors")
    tensors = read_tensors(path)
    change(tensors)
    write_tensors(path, tensors)
    return folder


def quantized(folder, packer, *, chosen=_BLOCK_MATRIX.search, input_first=False):
    """The checkpoint with its blocks' matrices packed, a float one with the same weights, and the packed layers."""
    packed = {}

    def pack(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 2 and chosen(name)]:
            layer, shape = name.removesuffix(".weight"), tensors.pop(name).shape
            packed[layer] = packer(layer, *(shape[::-1] if input_first else shape))
            tensors |= {f"{layer}.{suffix}": value for suffix, value in packed[layer].tensors.items()}

    def expand(tensors):
        tensors |= {f"{name}.weight": p.weight.T if input_first else p.weight for name, p in packed.items()}

    is_quanto = "quant_method" not in packer.config
    target = rewritten(folder, pack, **{} if is_quanto else {"quantization_config": packer.config})
    if is_quanto:
        (target / "quanto_qmap.json").write_text(json.dumps(dict.fromkeys(packed, packer.config)))
    return target, rewritten(folder, expand), packed


@functools.cache
def quantized_llama(name):
    return quantized(small_llama()[1], PACKERS[name])


def reference_logits(model, packed, ids):
    """PyTorch's logits with the packed layers' weights, and with their roundings as hooks."""
    model = copy.deepcopy(model)

    def through(function, x):
        return x if function is None else torch.from_numpy(function(x.numpy()))

    for name, layer in packed.items():
        module = model.get_submodule(name)
        module.weight = torch.nn.Parameter(torch.from_numpy(layer.weight), requires_grad=False)
        module.register_forward_pre_hook(lambda _, x, layer=layer: through(layer.inputs, x[0]))
        module.register_forward_hook(lambda _, x, y, layer=layer: through(layer.outputs, y))
    return model(torch.tensor(ids)).logits.numpy()


def as_floats(weight):
    """What an exported weight stands for, from the format's definition in NumPy."""
    parts = [_expanded(p.weight) if isinstance(p.weight, QArray) else p.weight for p in parts_of(weight)]
    return np.concatenate([part.astype(np.float32) for part in parts], max(parts[0].ndim - 2, 0))


def _expanded(array):
    format, columns = array.format, array.shape[-1]
    binary = np.unpackbits(array.codes, axis=-1, bitorder="little")[..., : columns * format.bits]
    codes = (binary.reshape(*array.shape, format.bits).astype(np.int64) << np.arange(format.bits)).sum(-1)
    groups = np.arange(columns) // (format.group_size or columns)
    scale = array.scale[..., groups].astype(np.float32)
    zero = 2 ** (format.bits - 1) if array.zero is None else array.zero[..., groups].astype(np.float32)
    if format.kind == "int":
        values = codes.astype(np.float32)
        stored = values * scale - zero if format.zero == "shift" else (values - zero) * scale
    else:
        values = array.table[codes] if format.kind == "table" else codes.astype(np.uint8).view(format.kind)
        stored = values.astype(np.float32) * scale
    return stored if array.order is None else np.take_along_axis(stored, np.argsort(array.order)[..., None, :], -1)


def assert_same_values(model, expected):
    """Both models' layers stand for the same numbers."""
    wanted = dict(layers(expected))
    assert dict(layers(model)).keys() == wanted.keys()
    for path, layer in layers(model):
        (weight, bias), (other, other_bias) = layer.export(), wanted[path].export()
        np.testing.assert_array_equal(as_floats(weight), as_floats(other), err_msg=path)
        np.testing.assert_array_equal(bias, other_bias, err_msg=path)


def fingerprint(model):
    """Everything that decides a model's results, down to the bits."""

    def of_layer(layer):
        leaves, structure = jax.tree.flatten(layer.export())
        return structure, getattr(layer, "activations", None), [(a.dtype, a.shape, a.tobytes()) for a in leaves]

    return model.spec, {path: of_layer(layer) for path, layer in layers(model)}
