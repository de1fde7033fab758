"""Ties the interpreter's twins to what the hardware is documented to do."""

import jax.numpy as jnp
import numpy as np
import pytest

from jquant_kernels.gpu import ptx
from jquant_kernels.gpu.dequantize import ROW_PAIRS
from jquant_kernels.gpu.registers import held_elements
from jquant_kernels.gpu.target import plgpu
from tests.kernels.gpu import emulator

WORDS = np.random.default_rng(0).integers(2**32, size=(3, 128), dtype=np.uint32)


def assert_meaning_matches_text(instruction, operands):
    block = emulator.Block({f"${place}": operand for place, operand in enumerate(operands, 1)})
    block.run(*emulator.parse(instruction.text))
    np.testing.assert_array_equal(ptx.emulate(instruction, *operands), block["$0"].astype(np.uint32), strict=True)


@pytest.mark.parametrize(
    ("instruction", "operands"),
    [
        *((each, (WORDS[0], WORDS[1] % 32)) for each in (ptx.SHIFT_LEFT, ptx.SHIFT_RIGHT)),
        *((each, WORDS) for each in (ptx.AND_XOR, ptx.SELECT, ptx.PERMUTE)),
        *((each, WORDS[:1]) for each in ptx.SPREAD),
    ],
)
def test_bit_operations_mean_what_their_text_says(instruction, operands):
    assert_meaning_matches_text(instruction, operands)


@pytest.mark.parametrize("dtype", ptx.MULTIPLY_ADD)
def test_multiply_add_means_what_its_text_says(dtype):
    instruction = ptx.MULTIPLY_ADD[dtype]
    ordinary = np.random.default_rng(1).normal(size=(3, 256)).astype(jnp.dtype(dtype)).view(np.uint32)
    assert_meaning_matches_text(instruction, ordinary)
    subnormals, largest_power = WORDS[0] & 0x80FF80FF, np.full(128, 0x7F007F00 if dtype == "bfloat16" else 0x78007800)
    assert_meaning_matches_text(instruction, (subnormals, largest_power, ordinary[2]))


def left_operand_elements(columns, per_register):
    """The manual's fragments of matrix A, the same for `wgmma` and for four warps of `mma`."""
    warp, group, member, run, right, lower, element = np.indices(
        (4, 8, 4, columns // (8 * per_register), 2, 2, per_register)
    )
    row = 16 * warp + group + 8 * lower
    column = (8 * run + 4 * right + member) * per_register + element
    return (row * columns + column).reshape(128, -1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_twin_deals_out_the_left_operand_as_tensor_cores_take_it(dtype):
    per_register = 4 // jnp.dtype(dtype).itemsize
    for layout in (plgpu.Layout.WGMMA if per_register == 2 else plgpu.Layout.WGMMA_8BIT, plgpu.Layout.MMA_LHS(dtype)):
        np.testing.assert_array_equal(held_elements(layout, (64, 128)), left_operand_elements(128, per_register))


def test_twin_gives_the_four_threads_of_a_row_the_same_scales():
    thread, group, lower = np.indices((128, 3, 2))
    expected = 64 * group + thread // 4 * 2 + lower
    np.testing.assert_array_equal(held_elements(ROW_PAIRS, (3 * 64,)), expected.reshape(128, -1))
