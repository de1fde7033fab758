"""Compiles LLVM modules, keeps the object code on disk, and links it into this process."""

import functools
import itertools
import threading
from collections.abc import Mapping, Sequence

import llvmlite.binding as llvm

from jquant_kernels.cpu.codegen.isa import InstructionSet
from jquant_kernels.disk_cache import DiskCache

# LLVM's global context is not thread-safe, and several threads may be tracing.
LOCK = threading.RLock()
_LIBRARY_NUMBERS = itertools.count()
_DISK = DiskCache("cpu-kernels")


def compile_object(source: str, isa: InstructionSet) -> bytes:
    """Object code that uses nothing beyond the features of `isa`."""
    with LOCK:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple(isa.triple).create_target_machine(
            cpu="x86-64" if isa.architecture == "x86_64" else "generic",
            features=",".join(f"+{feature}" for feature in isa.features),
            reloc="pic",
            codemodel="small",
        )
        module = llvm.parse_assembly(source)
        module.triple, module.data_layout = isa.triple, str(machine.target_data)
        module.verify()
        # The kernels are already vectorized and unrolled.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        return machine.emit_object(module)


def cached_object(source: str, isa: InstructionSet) -> bytes:
    """`compile_object` through the user's cache folder."""
    key = repr((source, isa.triple, isa.features, llvm.llvm_version_info)).encode()
    if (code := _DISK.read(key)) is None:
        _DISK.write(key, code := compile_object(source, isa))
    return code


def link(code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Loads object code for the life of the process, and gives the addresses of `exports`."""
    with LOCK:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        library = builder.link(_engine(), f"library{next(_LIBRARY_NUMBERS)}")
        # Never unloaded: threads may still be running the code while the interpreter exits.
        library.detach()
        return {name: library[name] for name in exports}


@functools.cache
def _engine() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)
