"""The GPU that kernels are written for, and how they are launched on it or in the interpreter."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu

from jquant_kernels.backend import Declined, usable_cores
from jquant_kernels.chaining import is_chained

# Mosaic GPU's names and signatures differ between the supported versions of JAX, so no one set of types fits.
plgpu: Any = mosaic_gpu
type Ref = Any

THREADS = 128
# Shared memory that a block loses to barriers, alignment and the driver.
RESERVED_BYTES = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """An NVIDIA GPU. `shared_bytes` is the most shared memory that one block may take."""

    capability: tuple[int, int]
    cores: int
    shared_bytes: int


CHIPS = {
    "sm_80": Chip(capability=(8, 0), cores=108, shared_bytes=163 * 1024),
    "sm_89": Chip(capability=(8, 9), cores=58, shared_bytes=99 * 1024),
    "sm_90": Chip(capability=(9, 0), cores=132, shared_bytes=227 * 1024),
    "sm_100": Chip(capability=(10, 0), cores=148, shared_bytes=227 * 1024),
}


def chip_of(device: Any) -> Chip:
    """Describes a JAX device. One that is no GPU stands for an H100, as it does for Mosaic GPU."""
    if device.platform != "gpu":
        return CHIPS["sm_90"]
    if device.compute_capability.startswith("gfx"):
        raise Declined("Mosaic GPU does not support AMD GPUs")
    major, minor = map(int, device.compute_capability.split("."))
    return Chip(capability=(major, minor), cores=device.core_count, shared_bytes=device.shared_memory_per_block_optin)


@dataclasses.dataclass(frozen=True)
class Target:
    chip: Chip
    interpret: bool

    def __post_init__(self) -> None:
        if self.chip.capability < (8, 0):
            raise Declined("the GPU kernels need Ampere or newer")

    @property
    def has_wgmma(self) -> bool:
        return self.chip.capability[0] == 9

    @property
    def instruction(self) -> str:
        return "wgmma" if self.has_wgmma else "mma"

    @property
    def has_tma(self) -> bool:
        """Whether there are bulk copies, which also clip at an array's edges, and clusters of blocks."""
        return self.chip.capability[0] >= 9

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends. The interpreter runs one at a time."""
        return self.has_tma and not self.interpret

    @property
    def is_chained(self) -> bool:
        return self.has_tma and is_chained()

    def await_previous(self) -> None:
        """Lets this kernel start early, up to this point. Before it, memory may be prefetched but not touched."""
        if self.overlaps_launches:
            plgpu.griddepcontrol_wait()

    def release_next(self) -> None:
        """The next kernel may start once every block has come here."""
        if self.overlaps_launches and self.is_chained:
            plgpu.griddepcontrol_launch_dependents()

    @property
    def copies_with_tma(self) -> bool:
        """The interpreter has no `cp.async`, so bulk copies of the same windows stand in for it."""
        return self.has_tma or self.interpret

    def runs_together(self, warpgroups: int) -> bool:
        """Whether this many warpgroups, in one block or cluster, may wait for each other.

        Interpreted ones wait on the threads of XLA's pool, and would hang if they took them all. The pool has a thread
        for each core or CPU device.
        """
        if not self.interpret or warpgroups == 1:
            return True
        return warpgroups < max(usable_cores(), len(jax.devices("cpu")))

    def launch(
        self, body: Callable[..., None], name: str, *, is_exact: bool = False, **arguments: Any
    ) -> Callable[..., Any]:
        """A kernel that `is_exact` gets precise functions, and room to add up across its warps."""
        kernel = plgpu.kernel(
            body,
            kernel_name=name,
            # Lane semantics leave every layout to the kernel, and so give the same code on each version of JAX.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                approx_math=not is_exact,
                reduction_scratch_bytes=4 * THREADS * is_exact,
            ),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,
            **arguments,
        )

        def call(*inputs: jax.Array) -> Any:
            # Indices in a kernel have 32 bits, whatever the program has chosen for its own numbers.
            with jax.enable_x64(False):
                return kernel(*inputs)

        return call


def load(ref: Ref, layout: Any, *, optimized: bool = False) -> jax.Array:
    """All of `ref`, in registers. `optimized` insists on reading shared memory without bank conflicts."""
    return plgpu.load(ref, layout=layout, optimized=optimized)


def tma_row_multiple(rows: int) -> int:
    """What a swizzled array's rows are padded to. Each pad is a launch; TMA fills in what a window overhangs."""
    return 8 if rows > 8 else 1


def swizzled(columns: int, dtype: Any) -> tuple[Any, ...]:
    """The arrangement of shared memory that tensor cores read, for rows of `columns` elements."""
    itemsize = jax.numpy.dtype(dtype).itemsize
    swizzle = plgpu.find_swizzle(columns * itemsize * 8)
    return plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)
