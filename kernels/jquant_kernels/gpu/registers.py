"""Work on each thread's own registers, which Pallas cannot express, with twins that its interpreter can run."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic_gpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from jquant_kernels.gpu import ptx
from jquant_kernels.gpu.target import THREADS, Ref, Target, plgpu

mgpu: Any = mosaic_gpu
SCALAR = plgpu.Layout.WG_SPLAT(())


@dataclasses.dataclass(frozen=True)
class Held:
    """An array and the layout that spreads it over a warpgroup."""

    array: jax.Array
    layout: Any


def held_elements(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`[128, count]`: the flat index of each element that each thread holds, in the order of its registers."""
    layout, flat = layout.to_mgpu(), np.arange(math.prod(shape))
    if isinstance(layout, mgpu.WGSplatFragLayout):
        return np.zeros((THREADS, 1), int)
    if isinstance(layout, mgpu.WGStridedFragLayout):
        return flat.reshape(-1, THREADS, layout.vec_size).swapaxes(0, 1).reshape(THREADS, -1)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    axes = [
        np.arange(size) * stride
        for size, stride in zip(layout.tiling.tile_shape(shape), layout.tiling.tile_strides(strides), strict=True)
    ]
    across = (*layout.warp_dims, *layout.lane_dims)
    threads = [axes[axis] if isinstance(axis, int) else np.zeros(axis.times, int) for axis in across]
    within = [axes[axis] for axis in range(-len(axes), 0) if axis not in (*across, layout.vector_dim)]
    return np.asarray(sum(np.ix_(*threads, *within, axes[layout.vector_dim]))).reshape(THREADS, -1)


def per_thread(
    target: Target,
    program: Callable[[ptx.Machine, Any], Sequence[ptx.Register]],
    operands: Any,
    result: jax.ShapeDtypeStruct,
    layout: Any,
) -> jax.Array:
    """Runs `program(machine, registers)` in every thread, to give the registers of `result` in `layout`.

    `operands` is a tree of `Held`, and `registers` the same tree with a list of 32-bit registers for each.
    """
    leaves, tree = jax.tree.flatten(operands)
    layouts, arrays = [leaf.layout for leaf in leaves], [leaf.array for leaf in leaves]

    def emulated(*values: np.ndarray) -> np.ndarray:
        registers = [
            list(np.ascontiguousarray(np.ravel(value)[held_elements(held, value.shape)]).view(np.uint32).T)
            for value, held in zip(map(np.asarray, values), layouts, strict=True)
        ]
        words = np.stack(program(ptx.emulate, jax.tree.unflatten(tree, registers)), axis=1)
        elements = np.empty(result.size, result.dtype)
        elements[held_elements(layout, result.shape)] = words.view(result.dtype)
        return elements.reshape(result.shape)

    def assembled(_: Any, *values: Any) -> Any:
        words = program(ptx.assemble, jax.tree.unflatten(tree, [_words(value) for value in values]))
        element = mgpu.utils.dtype_to_ir_type(result.dtype)
        register_type = ir.VectorType.get((layout.to_mgpu().vector_length,), element)
        count = mgpu.utils.bitwidth(register_type) // 32
        runs = [_vector(words[start : start + count]) for start in range(0, len(words), count)]
        return _fragment([vector.bitcast(register_type, run) for run in runs], result, layout)

    if target.interpret:
        return jax.pure_callback(emulated, result, *arrays)
    returned = plgpu.ShapeDtypeStruct(result.shape, result.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=layouts, return_type=returned)(assembled)(*arrays)


def join(target: Target, parts: Sequence[Held], layout: Any) -> jax.Array:
    """The registers of `parts`, one after the other, as one array in `layout`. Nothing moves between threads."""
    rows, first = sum(part.array.shape[0] for part in parts), parts[0].array
    result = jax.ShapeDtypeStruct((rows, *first.shape[1:]), first.dtype)
    return per_thread(target, lambda _, each: [word for words in each for word in words], list(parts), result, layout)


def gather(target: Target, ref: Ref, indices: Held) -> jax.Array:
    """`ref[indices]` for a vector in global memory, in the layout of `indices`, which must be in range."""
    result = jax.ShapeDtypeStruct(indices.array.shape, ref.dtype)
    if target.interpret:
        return ref[...].at[indices.array].get(mode="fill")

    def assembled(_: Any, first: Any, places: Any) -> Any:
        start, element = _address(first), first.mlir_dtype
        registers = []
        for register in places.registers.flat:
            values = [llvm.load(element, mgpu.utils.getelementptr(start, [at], element)) for at in _split(register)]
            registers.append(_vector(values))
        return _fragment(registers, result, indices.layout)

    returned = plgpu.ShapeDtypeStruct(result.shape, result.dtype, layout=indices.layout)
    inline = plgpu.inline_mgpu(arg_types=(SCALAR, indices.layout), return_type=returned)
    return inline(assembled)(ref[0], indices.array)


def prefetch(target: Target, ref: Ref) -> None:
    """Starts to move a vector in global memory to the L2 cache, which no later write can leave stale."""

    def assembled(_: Any, first: Any) -> None:
        size = ref.shape[0] * ref.dtype.itemsize // 16 * 16
        operands = [mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP), _address(first)]
        text = f"@$0 cp.async.bulk.prefetch.L2.global [$1], {size};"
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, "b,l", has_side_effects=True)

    if target.overlaps_launches:
        plgpu.inline_mgpu(arg_types=(SCALAR,))(assembled)(ref[0])


def filled(shape: tuple[int, ...], value: float, dtype: Any, layout: Any) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def _address(first: Any) -> Any:
    """Pallas takes any reference that inline code sees for an output. So the code gets a vector's first element
    instead, and finds its address in the instruction that loads it."""
    return mgpu.utils.memref_ptr(first.registers.item().owner.operands[0])


def _split(register: Any) -> list[Any]:
    """The 32-bit parts of a scalar or vector."""
    word, count = ir.IntegerType.get_signless(32), mgpu.utils.bitwidth(register.type) // 32
    if count == 1:
        return [mgpu.utils.bitcast(register, word)]
    words = mgpu.utils.bitcast(register, ir.VectorType.get((count,), word))
    return [vector.extract(words, [], [place]) for place in range(count)]


def _vector(scalars: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(scalars),), scalars[0].type), scalars)


def _words(fragment: Any) -> list[Any]:
    return [word for register in fragment.registers.flat for word in _split(register)]


def _fragment(registers: list[Any], result: jax.ShapeDtypeStruct, layout: Any) -> Any:
    layout = layout.to_mgpu()
    shaped = np.fromiter(registers, object).reshape(layout.registers_shape(result.shape))
    return mgpu.FragmentedArray(_registers=shaped, _layout=layout, _is_signed=mgpu.utils.is_signed(result.dtype))
