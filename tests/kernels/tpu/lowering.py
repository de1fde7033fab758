"""Lowers any program for a TPU generation, with no device, and checks the VMEM of the kernels in it."""

import base64
import dataclasses
import json
import math
import re

import jax
from jax.experimental.mosaic.dialects import tpu
from jax.experimental.pallas import tpu as pltpu
from jax.extend.mlir import ir

# JAX's name for each generation, and the cores that it shows as one device.
CHIPS = {
    "v4": ("TPU v4", 2),
    "v5e": ("TPU v5 lite", 1),
    "v5p": ("TPU v5p", 2),
    "v6e": ("TPU v6 lite", 1),
    "v7": ("TPU7x", 1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoweredKernel:
    """`vmem_bytes` counts two buffers for each block and one for each scratch array, in whole registers."""

    name: str
    vmem_bytes: int
    vmem_limit: int
    text: str


def on_chip(chip, axes=None):
    """A context in which kernels are planned and lowered for `chip`. `axes` maps mesh axes to their sizes."""
    (kind, cores), axes = CHIPS[chip], axes or {}
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")
    types = (jax.sharding.AxisType.Auto,) * len(axes)
    mesh = jax.sharding.AbstractMesh(tuple(axes.values()), tuple(axes), types, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def lower(function, *operands):
    return jax.jit(function).trace(*operands).lower(lowering_platforms=("tpu",))


def assert_lowers_within_vmem(chip, function, *operands):
    """Gives the distinct kernels of `function`. There must be some, and each must fit the limit that it asks for."""
    with on_chip(chip):
        kernels = kernels_of(lower(function, *operands))
        capacity = pltpu.get_tpu_info().vmem_capacity_bytes
    assert kernels, "the program has no TPU kernel"
    for kernel in kernels:
        assert kernel.vmem_bytes <= kernel.vmem_limit <= capacity, f"{kernel.name} does not fit the VMEM of {chip}"
    return kernels


def kernels_of(lowered):
    configs = []

    def visit(operation):
        attributes = operation.attributes
        if operation.name == "stablehlo.custom_call" and attributes["call_target_name"].value == "tpu_custom_call":
            configs.append((attributes["kernel_name"].value, attributes["backend_config"].value))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return [_read_kernel(name, json.loads(config)) for name, config in dict.fromkeys(configs)]


def _read_kernel(name, config):
    with ir.Context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
        main = module.body.operations[0]
        sizes = [_vmem_bytes(argument.type) for argument in main.regions[0].blocks[0].arguments]
        blocks = len(sizes) - main.attributes["scratch_operands"].value
        text = str(module)
    (scope,) = config["scoped_memory_configs"]
    return LoweredKernel(name=name, vmem_bytes=sum(sizes) + sum(sizes[:blocks]), vmem_limit=scope["size"], text=text)


def _vmem_bytes(argument):
    if "memory_space<vmem>" not in str(argument):
        return 0
    *leading, rows, columns = (1, *argument.shape)
    bits = int(re.search(r"\d+", str(argument.element_type)).group())
    registers = math.prod(leading) * math.ceil(rows * bits / (8 * 32)) * math.ceil(columns / 128)
    return registers * 8 * 128 * 4
