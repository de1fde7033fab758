"""`jax.jit` with compiled CPU programs kept on disk, so that a later process neither traces nor lowers them.

JAX's own cache is keyed by the lowered program, and getting that far takes seconds for a model's unrolled layers. The
key here is everything that a trace can see: the code, the settings, the processor, and the arguments' types.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import math
import os
import pickle
import platform
import secrets
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from inspect import signature
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.experimental import serialize_executable

from jquant_kernels.chaining import is_eager
from jquant_kernels.disk_cache import DiskCache
from jquant_kernels.dispatch import table
from jquant_kernels.dispatch.backends import is_interpreted

_OWN_PACKAGES = ("jquant", "jquant_kernels")
_LIBRARIES = ("jax", "jaxlib", "flax", "llvmlite", "ml_dtypes", "numpy")
_KEYED_MODULES = frozenset((*_OWN_PACKAGES, *_LIBRARIES, *sys.stdlib_module_names))
_DISK = DiskCache("cpu-programs")
# Keeps JAX from storing a second copy.
_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
_COMPILING = threading.Lock()
_is_enabled = False
_TURN = threading.RLock()
_takes_turns = False


@contextlib.contextmanager
def cached_programs() -> Iterator[None]:
    """Within this, the programs of jquant's models are kept in the user's cache folder, and taken from there.

    It applies to all threads, and only on a single CPU device. A key covers jquant's source as it is on disk, so do not
    use this with code that patches jquant, JAX or Flax in memory.
    """
    global _is_enabled
    before, _is_enabled = _is_enabled, True
    try:
        yield
    finally:
        _is_enabled = before


def take_turns() -> None:
    """From now on, programs are launched one at a time. Devices that start two in different orders would deadlock."""
    global _takes_turns
    _takes_turns = True


def jit[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """For a function at the top level of one of jquant's modules. `options` are those of `jax.jit`."""
    return cast(Function, _Program(function, options))


class _Program:
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._jitted, self._name = jax.jit(function, **options), (function.__module__, function.__qualname__)
        self._function, self._options = function, options
        self._parameters = list(signature(function).parameters)
        numbered = (self._parameters[index] for index in _several(options.get("static_argnums", ())))
        self._static = {*numbered, *_several(options.get("static_argnames", ()))}
        self._loaded: dict[Any, jax.stages.Compiled | None] = {}
        functools.update_wrapper(self, function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _takes_turns and is_eager():
            with _TURN:
                return _awaited_on_cpus(self._jitted(*args, **kwargs))
        if not (_is_enabled and is_eager() and _has_one_cpu_device()):
            return self._jitted(*args, **kwargs)
        named = dict(zip(self._parameters, args, strict=False))
        static = tuple((name, type(value), value) for name, value in (named | kwargs).items() if name in self._static)
        traced_args = tuple(value for name, value in named.items() if name not in self._static)
        traced_kwargs = {name: value for name, value in kwargs.items() if name not in self._static}
        leaves, structure = jax.tree.flatten((traced_args, traced_kwargs))
        call = (static, structure, tuple(map(_type_of, leaves)), _settings())
        if (compiled := self._loaded.get(call)) is None and call not in self._loaded:
            if (key := _key(self._name, call)) is not None:
                compiled = _load(key, structure) or self._compile(key, args, kwargs)
            self._loaded[call] = compiled
        return compiled(*traced_args, **traced_kwargs) if compiled else self._jitted(*args, **kwargs)

    def _compile(self, key: bytes, args: Sequence[Any], kwargs: dict[str, Any]) -> jax.stages.Compiled:
        from jquant_kernels.cpu.codegen import targets

        # A program from JAX's cache loses its machine code if it is serialized again. No new name is found there.
        twin = functools.wraps(self._function)(functools.partial(self._function))
        twin.__name__ += f"_{secrets.token_hex(8)}"
        lowered = jax.jit(twin, **self._options).lower(*args, **kwargs)
        with _COMPILING:
            threshold = jax.config.values[_THRESHOLD]
            jax.config.update(_THRESHOLD, math.inf)
            try:
                compiled = lowered.compile()
            finally:
                jax.config.update(_THRESHOLD, threshold)
        if _source_has_changed():
            return compiled
        # A program that calls back into Python cannot be kept.
        with contextlib.suppress(
            ValueError, TypeError, NotImplementedError, pickle.PickleError, jax.errors.JaxRuntimeError
        ):
            program, _, results = serialize_executable.serialize(compiled)
            _DISK.write(key, pickle.dumps((program, results, targets.named_in(program))))
        return compiled


def _load(key: bytes, arguments: Any) -> jax.stages.Compiled | None:
    from jquant_kernels.cpu.codegen import targets

    if (entry := _DISK.read(key)) is None:
        return None
    program, results, kernels = pickle.loads(entry)
    for name, code in kernels.items():
        targets.register(name, code)
    return serialize_executable.deserialize_and_load(program, arguments, results)


def _awaited_on_cpus(results: Any) -> Any:
    """CPU devices share their threads, and XLA lets queued programs take those that a running collective needs."""
    return jax.block_until_ready(results) if jax.default_backend() == "cpu" else results


def _several(value: Any) -> Sequence[Any]:
    return (value,) if isinstance(value, int | str) else value


def _type_of(leaf: Any) -> Any:
    if type(leaf) is np.ndarray:
        return leaf.shape, leaf.dtype
    kind = getattr(leaf, "aval", None) or jax.typeof(leaf)
    return (kind.shape, kind.dtype, "weak") if kind.weak_type else (kind.shape, kind.dtype)


def _settings() -> tuple[Any, ...]:
    return is_interpreted(), *jax.config.values.values()


@functools.cache
def _has_one_cpu_device() -> bool:
    """On an accelerator, tracing is also when each kernel is checked against the reference, so it is never skipped."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


class _KeyWriter(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        code = value if isinstance(value, type | types.FunctionType) else type(value)
        if (code.__module__ or "").partition(".")[0] not in _KEYED_MODULES:
            raise pickle.PicklingError(f"A change to {code} would not change the key.")
        return NotImplemented


def _key(*parts: Any) -> bytes | None:
    """None if the parts hold a caller's own code, such as a logits processor, or if ours is being edited."""
    installation = _installation()
    if _source_has_changed():
        return None
    writer = _KeyWriter(key := io.BytesIO())
    # Without a memo, equal values give equal bytes whether or not they are the same object.
    writer.fast = True
    try:
        writer.dump((installation, table.entries(), parts))
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError):
        return None
    return key.getvalue()


@functools.cache
def _source_files() -> list[Path]:
    return [path for name in _OWN_PACKAGES for path in sorted(Path(sys.modules[name].__path__[0]).rglob("*.py"))]


def _source_has_changed() -> bool:
    imported_at = vars(sys.modules["jquant"])["_IMPORTED_AT"]
    return any(not path.exists() or path.stat().st_ctime >= imported_at for path in _source_files())


@functools.cache
def _installation() -> tuple[Any, ...]:
    import llvmlite.binding as llvm

    from jquant_kernels.cpu.codegen.isa import host_instruction_sets
    from jquant_kernels.cpu.codegen.pool import thread_count

    source = hashlib.sha256()
    for path in _source_files():
        source.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), thread_count(), os.cpu_count()
    usable = str(host_instruction_sets()[0])
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_", "FLAX_", "JQUANT_")))
    versions = [importlib.metadata.version(name) for name in _LIBRARIES]
    return source.digest(), versions, sys.version, platform.system(), processor, usable, variables
