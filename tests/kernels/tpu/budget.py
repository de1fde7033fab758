"""Counts the vector operations of the decode kernels against each chip's budget. Nothing here is a measurement.

`python -m tests.kernels.tpu.budget` prints the table in docs/tpu-kernels.md, which also lists the assumptions.
"""

import math
import re

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from jquant_kernels import QFormat
from jquant_kernels.samples import abstract_weight
from jquant_kernels.tpu import TpuBackend
from tests.kernels.tpu.lowering import CHIPS, kernels_of, lower, on_chip

# Vector operations that a core issues in a cycle, and its clock in Hz.
ISSUE = {"v4": (2, 1.05e9), "v5e": (4, 1.5e9), "v5p": (4, 1.75e9), "v6e": (4, 1.75e9), "v7": (4, 2.2e9)}
# What Mosaic expands an operation into, for each register of its result. Any other counts as 1.
INT8_TO_BFLOAT16 = {"v4": 5, "v5e": 5, "v5p": 5, "v6e": 2, "v7": 2}
BYTE_GATHER = 4

_OPERATION = re.compile(
    r'"stable_mosaic\.(?:arith|tpu)\.(\w+)"\(.*: \((?:vector<(?:\d+x)+(\w+)>)?.*-> vector<((?:\d+x)+)(\w+)>'
)
_FREE = {"constant", "bitcast", "concatenate", "reshape"}


def decode_cost(chip, format, variant=""):
    """Operations per weight at one row, and the share of the chip's bandwidth that they allow."""
    x, weight = jax.ShapeDtypeStruct((1, 4096), jnp.bfloat16), abstract_weight((14336, 4096), format, TpuBackend().pack)
    with on_chip(chip):
        kernel = next(each for each in TpuBackend().matmul(x, weight, x.dtype, False) if variant in each.name)
        (lowered,) = kernels_of(lower(kernel.run, x, weight, None, None))
        bandwidth = pltpu.get_tpu_info().mem_bw_bytes_per_second
    block = math.prod(map(int, re.search(r"n(\d+)k(\d+)$", kernel.name).groups()))
    text = _branch_for_whole_numbers(lowered.text) if "+bytes" in kernel.name else lowered.text
    per_weight = sum(_registers(chip, *match) for match in _OPERATION.findall(text)) * 1024 / block
    weights_per_second = math.prod(ISSUE[chip]) * 1024 / per_weight
    return per_weight, weights_per_second * weight.nbytes / math.prod(weight.shape) / bandwidth


def _branch_for_whole_numbers(text):
    (branch,) = (part for part in text.split("scf.yield") if re.search(r"dynamic_gather.*xi8>", part))
    return branch


def _registers(chip, name, source, shape, dtype):
    if name in _FREE:
        return 0
    *leading, rows, columns = (1, *map(int, shape[:-1].split("x")))
    bits = int(re.search(r"\d+", source if dtype == "i1" else dtype).group())
    expansions = {("sitofp", "i8"): INT8_TO_BFLOAT16[chip], ("dynamic_gather", "i8"): BYTE_GATHER}
    registers = math.prod(leading) * math.ceil(rows * bits / 256) * math.ceil(columns / 128)
    return registers * expansions.get((name, source), 1)


if __name__ == "__main__":
    table = QFormat(bits=4, kind="table", group_size=32)
    for format, variant in [
        (QFormat(bits=8, group_size=32), ""),
        (QFormat(bits=8), ""),
        (QFormat(bits=4, group_size=128), ""),
        (QFormat(bits=4, group_size=128, zero="point"), ""),
        (QFormat(bits=4, group_size=32), ""),
        (table, ""),
        (table, "+lanes"),
        (QFormat(bits=2, group_size=32, zero="point"), ""),
    ]:
        cells = ["{:.1f}, {:.0%}".format(*decode_cost(chip, format, variant)) for chip in CHIPS]
        print(f"| {format} {variant} | {' | '.join(cells)} |")
