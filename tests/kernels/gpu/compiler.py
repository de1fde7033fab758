"""Compiles JAX programs to machine code for an NVIDIA GPU that is not there.

It needs jax 0.11 with its CUDA plugin, the `nvidia-cuda-nvcc` and `nvidia-cuda-nvdisasm` wheels, and
`JAX_PLATFORMS=cpu`. The compiler keeps the first architecture that it sees, so use one in each process.
"""

import collections
import dataclasses
import functools
import importlib
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
from jax.experimental import topologies

from jquant_kernels.gpu import CHIPS

_INSTRUCTION = re.compile(r".*/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?(\S.*)")
_TENSOR_CORE = re.compile(r"[HIQ]G?MMA\b")
_architectures = set()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MachineCode:
    """One Mosaic GPU kernel.

    Attributes:
        report: what `ptxas` said of it.
        parameters: for each of its pointer parameters, the place among the call's inputs and outputs.
    """

    name: str
    ptx: str
    sass: str
    report: str
    grid: tuple[int, int, int]
    shared_bytes: int
    parameters: list[int]

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.report)[1])

    @property
    def spilled_bytes(self):
        return sum(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", self.report)))

    @property
    def is_serialized(self):
        """Whether `ptxas` gave up on running `wgmma` asynchronously, or on moving registers between warpgroups."""
        return "Potential Performance Loss" in self.report

    @property
    def uses_tensor_cores(self):
        return bool(_TENSOR_CORE.search(self.sass))

    @property
    def releases_next(self):
        return "griddepcontrol.launch_dependents" in self.ptx

    @property
    def waits_before_touching_memory(self):
        """A read-only load could be moved ahead of the wait by another assembler."""
        before, wait, _ = self.sass.partition("ACQBULK")
        return (
            bool(wait) and not re.search(r"\b(?:LDG?|STG?|UBLKCP|UTMALDG|UTMASTG)\b", before) and ".nc" not in self.ptx
        )

    def loops(self):
        """The instructions of each innermost loop that uses tensor cores, counted by opcode."""
        opcodes, labels, spans = [], {}, []
        for line in self.sass.splitlines():
            if label := re.match(r"(\.L_\w+):", line):
                labels[label[1]] = len(opcodes)
            elif instruction := _INSTRUCTION.match(line):
                opcodes.append(instruction[1].split()[0].split(".")[0])
                target = re.search(r"\.L_\w+", instruction[1])
                start = labels.get(target[0]) if target and opcodes[-1] == "BRA" else None
                if start is not None and any(map(_TENSOR_CORE.match, opcodes[start:])):
                    spans.append((start, len(opcodes)))
        # Slow paths lie after the kernel's end and jump back into it, which looks like a loop around an exit.
        spans = [(start, end) for start, end in spans if "EXIT" not in opcodes[start:end]]
        inner = [
            one for one in spans if not any(one != other and one[0] <= other[0] < other[1] <= one[1] for other in spans)
        ]
        return [collections.Counter(opcodes[start:end]) for start, end in inner]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Program:
    executable: jax.stages.Compiled
    kernels: list[MachineCode]

    @property
    def temporary_bytes(self):
        return self.executable.memory_analysis().temp_size_in_bytes

    @property
    def fusions(self):
        """The launches that XLA adds around the kernels."""
        entry = self.executable.as_text().partition("\nENTRY")[2]
        return len(re.findall(r" (?:fusion|copy)\(", entry))


def compile_for(architecture, function, *operands, jit=jax.jit):
    """Compiles `function` for one of `CHIPS`. `operands` are pytrees of arrays or of `ShapeDtypeStruct`."""
    _architectures.add(architecture)
    assert len(_architectures) == 1, f"One process cannot compile for all of {_architectures}."
    sharding = jax.sharding.SingleDeviceSharding(devices(architecture)[0])
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), operands)
    with tempfile.TemporaryDirectory() as folder, targeting(architecture):
        lowered = jit(function).lower(*shapes)
        # Mosaic GPU takes the first `ptxas` on the path, which should be the wheel's on every machine.
        [wheels] = importlib.import_module("nvidia.cu13").__path__
        path = os.pathsep.join((str(Path(wheels, "bin")), os.environ["PATH"]))
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, PATH=path):
            executable = lowered.compile()
        return Program(executable=executable, kernels=[_read(dump) for dump in sorted(Path(folder).glob("*.ptx"))])


def targeting(architecture):
    """A context for tracing and lowering: Mosaic GPU takes its architecture from the default device, here the CPU."""
    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", return_value=CHIPS[architecture].capability)


def _read(path):
    ptx, sass, report = (path.with_suffix(suffix).read_text() for suffix in (".ptx", ".sass_ctrl", ".ptxas"))
    host, _, rest = path.with_suffix(".mlir-passes.log").read_text().partition("gpu.launch_func")
    host, launch = host[host.rindex("func.func") :], rest[: rest.index("\n")]
    # The host code loads each buffer's pointer from an array, and passes them in the order of their first use.
    loads = re.findall(r"(?:\[(\d+)\] : \(!llvm.ptr\).*\n\s*)?(%\w+) = llvm.load", host)
    buffers = {pointer: int(place or 0) for place, pointer in loads}
    shared_bytes = re.search(r"dynamic_shared_memory_size %c(\d+)", launch)
    return MachineCode(
        name=re.search(r"\.entry\s+(\w+)", ptx)[1],
        ptx=ptx,
        sass=sass,
        report=report,
        grid=tuple(map(int, re.search(r"blocks in \(%c(\d+)\w*, %c(\d+)\w*, %c(\d+)", launch).groups())),
        shared_bytes=int(shared_bytes[1]) if shared_bytes else 0,
        parameters=[buffers[name] for name in re.findall(r"(%\w+) : !llvm.ptr", launch) if name in buffers],
    )


@functools.cache
def devices(architecture, count=1):
    chip = CHIPS[architecture]
    major, minor = chip.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # Only XLA's own fusions look at the rates and sizes that `Chip` lacks; they are an H100's throughout.
    facts = {
        "core_count": chip.cores,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": chip.shared_bytes,
        "shared_memory_per_core": chip.shared_bytes + 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "l2_cache_size": 50 * 2**20,
        "memory_bandwidth": 3350 * 10**9,
        "device_memory_size": 80 * 2**30,
    }
    description = f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {architecture}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            {" ".join(f"{name}: {value}" for name, value in facts.items())}
        }}"""
    return topologies.get_topology_desc(platform="cuda", target_config=description, topology=f"1x1x{count}").devices
