"""The thread pool and the cache of object code."""

import concurrent.futures
import ctypes
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import jquant_kernels
from jquant_kernels import JQuantError
from jquant_kernels.cpu.codegen import flow, jit, pool
from jquant_kernels.cpu.codegen.isa import Portable
from jquant_kernels.cpu.codegen.module import Module
from jquant_kernels.cpu.codegen.pointers import Pointer
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.cpu import suite


def counting_job():
    """A function that adds 1 to each element of an array, one task for each, `rounds` times over."""
    module = Module()
    with flow.function(module, "count", 3) as (address, size, rounds):
        for _ in flow.loop(0, rounds):
            pool.parallel(size)(lambda index: (Pointer.at(address, np.int64) + index).atomic("add", 1))
    entry = jit.link(jit.compile_object(str(module), Portable()), ["count"], pool.symbols())["count"]
    count = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(entry)

    def run(size, rounds):
        counts = np.zeros(size, np.int64)
        count(counts.ctypes.data, size, rounds)
        return (counts == rounds).all()

    return run


def in_new_process(function, threads):
    code = f"from {__name__} import {function.__name__} as run; run()"
    environment = {**os.environ, "JQUANT_NUM_THREADS": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, timeout=120).stdout


def results():
    weight = jquant_kernels.pack(random_weight((3000, 200), suite.TABLE), "cpu")
    # Half the products are subnormal, which XLA's threads flush to zero.
    x = checks.normal((64, 200)) * np.repeat(np.float32([1, 1e-37]), 32)[:, None]
    cache = jquant_kernels.KeyValues(keys=checks.normal((1, 2, 2000, 64)), values=checks.normal((1, 2, 2000, 64)))
    options = jquant_kernels.AttentionOptions(scale=0.125)
    attended = jquant_kernels.attention(checks.normal((1, 1, 6, 64)), cache, np.int32([2000]), options)
    return np.asarray(jquant_kernels.matmul(x, weight)).tobytes() + np.asarray(attended).tobytes()


def write_results():
    sys.stdout.buffer.write(results())


def stress_and_fork():
    run = counting_job()
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        assert all(executor.map(run, [0, 1, 2, 3, 7, 64, 1000], [2000] * 7))
        running = executor.submit(run, 100, 20_000)
        child = os.fork()
        if not child:
            os._exit(not run(100, 1000))
        assert os.waitpid(child, 0)[1] == 0
        assert running.result()

    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1, "workers spin while idle"
    assert run(1000, 10)


def test_each_task_runs_once_among_other_callers_and_after_a_fork():
    in_new_process(stress_and_fork, 5)


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 7])
def test_results_do_not_depend_on_the_threads(threads):
    assert in_new_process(write_results, threads) == results()


def test_concurrent_calls():
    weight, x = jquant_kernels.pack(random_weight((3000, 200), suite.TABLE), "cpu"), checks.normal((64, 200))
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        products = list(executor.map(lambda _: np.asarray(jquant_kernels.matmul(x, weight)), range(100)))
    assert all(np.array_equal(product, jquant_kernels.matmul(x, weight)) for product in products)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "1000"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("JQUANT_NUM_THREADS", setting)
    with pytest.raises(JQuantError, match="JQUANT_NUM_THREADS"):
        pool.thread_count()


def test_threads_follow_the_affinity(monkeypatch):
    monkeypatch.delenv("JQUANT_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 4, 9}, raising=False)
    assert pool.thread_count() == 3


def test_object_code_is_kept_and_mended(monkeypatch, tmp_path):
    compiled = []
    monkeypatch.setattr(jit.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(jit, "compile_object", lambda source, isa: compiled.append(source) or source.encode())
    assert [jit.cached_object(source, Portable()) for source in ("a", "a", "b")] == [b"a", b"a", b"b"]
    assert compiled == ["a", "b"]
    for path in (tmp_path / "cpu-kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert jit.cached_object("a", Portable()) == b"a"
    assert compiled == ["a", "b", "a"]


def test_the_cache_folder_may_be_unusable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(jit.platformdirs, "user_cache_path", lambda name: tmp_path / "file")
    assert jit.cached_object("", Portable()) == jit.compile_object("", Portable())
