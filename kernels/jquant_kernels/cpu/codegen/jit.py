"""Compiles LLVM modules, keeps the object code on disk, and links it into this process."""

import contextlib
import functools
import hashlib
import itertools
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import llvmlite.binding as llvm
import platformdirs

from jquant_kernels.cpu.codegen.isa import InstructionSet

# LLVM's global context is not thread-safe, and several threads may be tracing.
LOCK = threading.RLock()
_LIBRARY_NUMBERS = itertools.count()
_DIGEST_BYTES = hashlib.sha256().digest_size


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
    """`compile_object` through the user's cache folder. A file that fails its checksum is made again."""
    key = hashlib.sha256(repr((source, isa.triple, isa.features, llvm.llvm_version_info)).encode())
    path = platformdirs.user_cache_path("jquant") / "cpu-kernels" / key.hexdigest()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = compile_object(source, isa)
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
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
