"""The thread pool and the cache of object code."""

import concurrent.futures
import os
import subprocess
import sys
import time

import jax
import numpy as np
import platformdirs
import pytest

import jquant_kernels
from jquant_kernels import JQuantError
from jquant_kernels.cpu.codegen import ffi, flow, jit, pool
from jquant_kernels.cpu.codegen.affinity import Cores
from jquant_kernels.cpu.codegen.isa import Portable
from jquant_kernels.cpu.codegen.pointers import stack
from jquant_kernels.samples import random_weight
from tests.kernels import checks
from tests.kernels.cpu import harness, suite


class Counting(ffi.Handler):
    """Each of `rounds` jobs adds 1 to every element, in a task of its own."""

    def emit(self, frame):
        rounds = frame.attribute("rounds", np.int64)
        counts, (size,) = frame.result("counts", np.int32, None)
        counts.clear(size)
        for _ in flow.loop(0, rounds):
            frame.parallel(size)(lambda index: (counts + index).atomic("add", 1))


def counting_call(size, rounds):
    results = [jax.ShapeDtypeStruct((size,), np.int32)]
    return [], results, None, {"rounds": np.int64(rounds)}


def counts_in_xla(size, rounds):
    *call, attributes = counting_call(size, rounds)
    return (np.asarray(Counting(isa=Portable()).call(*call, **attributes)) == rounds).all()


def counts_outside_xla(size, rounds):
    return (harness.run_fenced(Counting(isa=Portable()), *counting_call(size, rounds))[0] == rounds).all()


class Meeting(ffi.Handler):
    """Two tasks that each wait up to 20 seconds for the other to begin."""

    def emit(self, frame):
        met, (size,) = frame.result("met", np.int32, 2)
        arrivals = stack(np.int64)
        arrivals.store(0)

        @frame.parallel(size)
        def meet(index):
            arrivals.atomic("add", 1)
            for _ in flow.loop(0, 20_000):
                with flow.when(arrivals.atomic_load() < 2):
                    flow.call("usleep", 1000)
            (met + index).store(arrivals.atomic_load().astype(np.int32))


class Moving(ffi.Handler):
    """The core before and after leaving it."""

    def emit(self, frame):
        found, cores = frame.result("cores", np.int64, 2)[0], Cores(self.isa)
        found.store(cores.current())
        cores.leave(found.load())
        (found + 1).store(cores.current())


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
    sizes = [1, 2, 3, 7, 64, 1000]
    with concurrent.futures.ThreadPoolExecutor(3) as executor:
        for counts in (counts_in_xla, counts_outside_xla):
            assert all(executor.map(counts, sizes, [2000] * len(sizes)))
        running = executor.submit(counts_in_xla, 1000, 20_000)
        time.sleep(0.05)
        with jit.LOCK:
            child = os.fork()
        if not child:
            os._exit(not counts_outside_xla(100, 1000))
        assert os.waitpid(child, 0)[1] == 0
        assert running.result()

    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1, "helpers spin while idle"


@pytest.mark.skipif(pool.thread_count() < 2, reason="needs two processors")
def test_xla_lends_a_thread():
    met = Meeting(isa=Portable()).call([], [jax.ShapeDtypeStruct((2,), np.int32)])
    assert met.tolist() == [2, 2]


@pytest.mark.skipif(sys.platform != "linux" or pool.thread_count() < 2, reason="needs Linux and two processors")
@pytest.mark.parametrize("count", [1, 2])
def test_a_thread_leaves_its_core_if_it_may_and_keeps_its_affinity(count):
    allowed, results = set(sorted(os.sched_getaffinity(0))[:count]), [jax.ShapeDtypeStruct((2,), np.int64)]

    def moves():
        os.sched_setaffinity(0, allowed)
        pairs = [harness.run_fenced(Moving(isa=Portable()), [], results, None, {})[0].tolist() for _ in range(20)]
        return pairs, os.sched_getaffinity(0)

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        pairs, afterwards = executor.submit(moves).result()
    assert afterwards == allowed >= set(np.ravel(pairs))
    # The scheduler is free to move it back.
    assert sum(before != after for before, after in pairs) >= 15 * (count - 1)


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
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(jit, "compile_object", lambda source, isa: compiled.append(source) or source.encode())
    assert [jit.cached_object(source, Portable()) for source in ("a", "a", "b")] == [b"a", b"a", b"b"]
    assert compiled == ["a", "b"]
    for path in (tmp_path / "cpu-kernels").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert jit.cached_object("a", Portable()) == b"a"
    assert compiled == ["a", "b", "a"]


def test_the_cache_folder_may_be_unusable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "file")
    assert jit.cached_object("", Portable()) == jit.compile_object("", Portable())


def test_a_handler_that_is_defined_again_runs_its_new_code():
    def run(value):
        class Fill(ffi.Handler):
            def emit(self, frame):
                frame.result("out", np.int32, 1)[0].store(value)

        return int(Fill(isa=Portable()).call([], [jax.ShapeDtypeStruct((1,), np.int32)])[0])

    assert [run(1), run(2)] == [1, 2]
