"""What a second process takes from the disk, and what it never imports."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest

import jquant
from jquant import programs
from jquant_kernels.disk_cache import DiskCache
from tests.pipelines import checkpoints

TRACES = []
# Runs the command line, and then reports what it imported and traced.
REPORTER = """
import atexit, json, sys
import jax.monitoring
traced = []
def note(event, seconds, fun_name=None, **_):
    if event.endswith("jaxpr_to_mlir_module_duration"):
        traced.append(fun_name)
jax.monitoring.register_event_duration_secs_listener(note)
atexit.register(lambda: print(json.dumps([sorted(sys.modules), traced]), file=sys.stderr))
from jquant.cli import main
main()
"""


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(jquant, "_IMPORTED_AT", time.time() + 3600)
    TRACES.clear()
    return tmp_path / "cache"


def scaled(tree, factor, *, offset=0):
    TRACES.append(factor)
    return jax.tree.map(lambda x: x * factor + offset, tree)


def in_new_process(*args, **kwargs):
    """A new wrapper of a new function object has nothing in memory."""
    twin = functools.wraps(scaled)(lambda tree, factor, *, offset=0: scaled(tree, factor, offset=offset))
    with jquant.cached_programs():
        return programs.jit(twin, static_argnums=1)(*args, **kwargs)


def test_a_program_is_traced_once_for_each_key():
    x = np.arange(3, dtype=np.int32)
    calls = [({"a": x}, 2), ({"b": x}, 2), ({"a": x[:2]}, 2), ({"a": x}, 3), ({"a": x}, 2.0), ({"a": x / 2}, 2)]
    calls += [({"a": 1.0}, 2), ({"a": np.float32(1)}, 2)]
    for offset in (0, 5):
        for tree, factor in calls:
            expected = jax.tree.map(lambda x: jnp.asarray(x) * factor + offset, tree)  # noqa: B023
            found = in_new_process(tree, factor, offset=offset)
            assert repr(found) == repr(expected)
        assert len(TRACES) == len(calls)


def test_settings_code_and_tuning_are_in_the_key(monkeypatch, tmp_path):
    def is_traced():
        TRACES.clear()
        programs._installation.cache_clear()
        assert in_new_process(np.float32(2), 2) == 4
        return bool(TRACES)

    (source := tmp_path / "module.py").write_text("a = 1")
    monkeypatch.setattr(programs, "_source_files", lambda: [source])
    assert is_traced() and not is_traced()
    with jax.default_matmul_precision("bfloat16"):
        assert is_traced()
    source.write_text("a = 2")
    assert is_traced() and not is_traced()
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert is_traced()
    (tmp_path / "tuned.json").write_text('{"cpu": {"call": "kernel"}}')
    monkeypatch.setenv("JQUANT_TUNING_TABLE", str(tmp_path / "tuned.json"))
    assert is_traced() and not is_traced()
    (tmp_path / "tuned.json").write_text('{"cpu": {"call": "other"}}')
    programs.table._read.cache_clear()
    assert is_traced()
    # The running code may be older than the files.
    monkeypatch.setattr(jquant, "_IMPORTED_AT", 0)
    assert is_traced() and is_traced()
    programs._installation.cache_clear()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Custom:
    x: float


def test_a_callers_own_code_and_traces_bypass_the_disk(cache):
    assert in_new_process(Custom(1.0), 2).x == 2
    assert jax.jit(lambda x: in_new_process(x, 2))(1.0) == 2
    assert programs.jit(scaled, static_argnums=1)(1.0, 2) == 2
    assert not cache.exists()


def test_a_program_with_a_large_constant_is_kept():
    table = np.arange(4096, dtype=np.float32)

    def shifted(x):
        TRACES.append(x)
        return x + table

    for _ in range(2):
        with jquant.cached_programs():
            np.testing.assert_array_equal(programs.jit(shifted)(1.0), table + 1)
    assert len(TRACES) == 1


def test_a_damaged_program_is_made_again(cache):
    in_new_process(1.0, 2)
    (entry,) = (cache / "cpu-programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [in_new_process(1.0, 2) for _ in range(2)] == [2, 2]
    assert len(TRACES) == 2


def test_the_entries_used_longest_ago_make_room(cache):
    disk = DiskCache("things", most_bytes=2500)
    for age, key in enumerate((b"a", b"b")):
        disk.write(key, key * 1000)
        os.utime(disk._path(key), (age, age))
    assert disk.read(b"a") == b"a" * 1000
    disk.write(b"c", b"c" * 1000)
    assert [disk.read(key) is not None for key in (b"a", b"b", b"c")] == [True, False, True]
    assert (cache / "things").stat().st_mode & 0o077 == 0


def test_a_full_disk_leaves_nothing_behind(cache, monkeypatch):
    def fill(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", fill)
    assert in_new_process(1.0, 2) == 2
    assert not list((cache / "cpu-programs").iterdir())


def python(home, code, *arguments, **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "HOME": str(home), "JAX_PLATFORMS": "cpu"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "XLA_FLAGS": "", **variables}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done


def run(home, *arguments):
    done = python(home, REPORTER, *arguments)
    modules, traced = json.loads(done.stderr.splitlines()[-1])
    return done.stdout, set(modules), traced


@pytest.mark.slow
def test_the_main_job_imports_and_traces_only_what_it_needs(tmp_path):
    _, modules, _ = run(tmp_path, "convert", checkpoints.chat()[1], tmp_path / "saved", "--quantize", "int8")
    assert "transformers" in modules and "torch" not in modules
    command = ("generate", tmp_path / "saved", "Hello", "--max-new-tokens", "9")
    first, modules, traced = run(tmp_path, *command)
    assert first.strip() and traced and "torch" not in modules
    second, modules, traced = run(tmp_path, *command)
    assert (second, traced) == (first, [])
    unneeded = {"torch", "transformers", "scipy.special", "matplotlib", "lm_eval", "jquant_kernels.gpu"}
    assert not modules & unneeded
    assert [folder.stat().st_mode & 0o077 for folder in tmp_path.rglob("jquant/*")] == [0] * 4
    (tmp_path / "file").touch()
    assert run(tmp_path / "file", *command)[0] == first


@pytest.mark.slow
def test_a_program_in_the_cache_of_jax_can_be_kept(tmp_path):
    code = """
import jax, jquant
from jquant import programs
def wave(x):
    return jax.numpy.sin(x) + 1
jax.jit(wave)(0.0)
for _ in range(2):
    jax.clear_caches()
    with jquant.cached_programs():
        print(programs.jit(wave)(0.0))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert python(tmp_path, code, **settings).stdout.split() == ["1.0", "1.0"]
    assert len(list(tmp_path.rglob("cpu-programs/*"))) == len(list(tmp_path.glob("jax/jit_wave*-cache"))) == 1


def test_help_imports_no_large_library(tmp_path):
    modules = python(tmp_path, "import sys, jquant.cli; print(*sys.modules)").stdout.split()
    assert not {"jax", "numpy", "transformers", "huggingface_hub"} & set(modules)
