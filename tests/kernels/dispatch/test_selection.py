"""Which kernel a call gets, and how measurements change that."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import Explanation, KernelWarning, QFormat, timing, tuning
from jquant_kernels.dispatch import table
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.errors import TuningError
from jquant_kernels.samples import random_values, random_weight

pytestmark = pytest.mark.usefixtures("own_traces")

WEIGHT = random_weight((32, 64), QFormat(bits=8))
KEY = "cpu matmul int8/channel 32x64 float32>float32 rows<=4 rounded"


def same(result, *_):
    return result


@pytest.fixture
def weight():
    return kernels.pack(WEIGHT, "cpu")


@pytest.fixture(autouse=True)
def clearings(monkeypatch):
    """Clearing JAX's caches for real would slow every later test."""
    calls = []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(None))
    return calls


def test_explain_gives_the_reason_for_xla(weight):
    odd = kernels.pack(random_weight((32, 64), QFormat(bits=4, group_size=8)), "tpu")
    assert kernels.explain(odd, backend="tpu") == Explanation(
        "xla", "the TPU kernels need groups of a multiple of 16, not 8"
    )
    assert kernels.explain(WEIGHT, backend="cpu") == Explanation("xla", "the weight is not packed for cpu")
    assert kernels.explain(WEIGHT) == Explanation("xla", "the reference backend has no kernels")
    assert "not float32" in kernels.explain(kernels.pack(WEIGHT, "gpu"), 1, jnp.float32).reason
    assert kernels.explain(np.zeros((8, 8), jnp.bfloat16), backend="gpu").kernel == "xla"


def test_explain_follows_rows_activations_and_operation(weight):
    assert "int8" in kernels.explain(weight, activations="int8").kernel
    assert "Lookup" in kernels.explain(weight, operation="lookup").kernel
    assert "Matmul" in kernels.explain(np.zeros((8, 8), jnp.bfloat16), backend="cpu").kernel
    stack = kernels.pack(random_weight((2, 128, 128), QFormat(bits=4)), "gpu")
    assert "decode" in kernels.explain(stack, 2, jnp.bfloat16).kernel
    assert "prefill" in kernels.explain(stack, 512, jnp.bfloat16).kernel


def test_the_users_table_overrides_the_shipped_one(weight, offer, monkeypatch, tmp_path, table_path, clearings):
    offer("matmul", first=same, second=lambda result, *_: result * 0, third=same)
    assert kernels.explain(weight, 3) == Explanation("first", "heuristic")
    monkeypatch.setattr(table, "SHIPPED_PATH", tmp_path / "shipped.json")
    table.SHIPPED_PATH.write_text(json.dumps({table.device_name(): {KEY: "third"}}))
    table.store("another device", {KEY: "xla"})
    assert kernels.explain(weight, 3).kernel == "third"
    table.store(table.device_name(), {KEY: "second"})
    assert [kernels.explain(weight, rows).kernel for rows in (2, 3, 4, 5)] == ["first", "second", "second", "first"]
    assert not np.asarray(kernels.matmul(np.ones((3, 64)), weight)).any()
    assert len(json.loads(table_path.read_text())) == len(clearings) == 2
    assert list(table_path.parent.iterdir()) == [table_path]


def test_an_entry_may_name_xla_or_a_kernel_that_is_gone(weight, offer):
    offer("matmul", first=same)
    table.store(table.device_name(), {KEY: "xla"})
    assert kernels.explain(weight, 4).kernel == "xla"
    table.store(table.device_name(), {KEY: "gone"})
    assert kernels.explain(weight, 4).kernel == "first" and "gone" in kernels.explain(weight, 4).reason


def test_an_entry_serves_its_whole_bucket_of_rows():
    weight = kernels.pack(random_weight((128, 256), QFormat(bits=4, group_size=128)), "tpu")
    (call,) = tuning.tunable_calls(kernels.matmul, np.zeros((4, 256), jnp.bfloat16), weight)
    tuned = call.candidates(get_backend("tpu"))[1].name
    table.store(table.device_name(), {call.key: tuned})
    assert kernels.explain(weight, 3, jnp.bfloat16).kernel == tuned.replace("/m4", "/m3") != tuned


@pytest.mark.parametrize(
    "content",
    [b"", b'{"cpu": {"a', b"\xff\xfe", b"[]", b'{"cpu": 1}', b'{"cpu": {"a": [1]}}', b"[" * 10**5],
    ids=range(7),
)
def test_a_damaged_table_is_ignored_and_replaced(weight, table_path, content):
    table_path.parent.mkdir()
    table_path.write_bytes(content)
    with pytest.warns(KernelWarning, match="Ignoring the tuning table"):
        assert kernels.explain(weight).reason == "heuristic"
    with pytest.warns(KernelWarning):
        table.store("cpu", {KEY: "xla"})
    assert json.loads(table_path.read_text()) == {"cpu": {KEY: "xla"}}


def test_a_table_that_cannot_be_written_says_so(weight, table_path):
    table_path.parent.touch()
    with pytest.raises(TuningError, match=table.PATH_VARIABLE):
        table.store("cpu", {KEY: "xla"})
    assert kernels.explain(weight).reason == "heuristic"


@pytest.mark.filterwarnings("error")
def test_the_shipped_table_is_readable():
    assert table._read(table.SHIPPED_PATH) == json.loads(table.SHIPPED_PATH.read_text())


def test_tuning_picks_the_fastest_kernel_that_is_right(weight, offer, monkeypatch):
    offer("matmul", guess=same, wrong=lambda result, *_: -result, fast=same)
    times, seconds = iter([3.0, 2.0, 1.0]), timing.Rotation.seconds
    monkeypatch.setattr(timing.Rotation, "seconds", lambda self: (seconds(self) > 0) * next(times))
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    (call,) = tuning.tunable_calls(
        lambda x: [kernels.matmul(x, weight), kernels.matmul(x[:3], weight)], np.ones((4, 64))
    )
    measurement = tuning.measure(call)
    assert measurement.seconds == {"guess": 3, "xla": 2, "fast": 1} and list(measurement.faults) == ["wrong"]
    tuning.store([measurement])
    assert kernels.explain(weight, 4).kernel == "fast"


def test_a_tie_goes_to_the_heuristic():
    assert tuning.Measurement(device="", key="", seconds={"guess": 1, "xla": 0.99}, faults={}).fastest == "guess"


def test_kernels_for_an_absent_device_are_not_timed(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    (call,) = tuning.tunable_calls(kernels.matmul, np.ones((1, 64)), kernels.pack(WEIGHT, "tpu"))
    with pytest.raises(TuningError, match="cannot be timed here"):
        tuning.measure(call)


def test_a_rotation_keeps_every_call_inside_its_loop(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    copies = [random_values((64, 64), np.float32, seed=seed) for seed in range(3)]
    rotation = timing.Rotation(lambda x, weight: x @ jnp.tanh(weight), np.ones((8, 64), np.float32), copies)
    text = rotation._program.as_text()
    assert text.count(" dot(") == 3 and " dot(" not in text.partition("\nENTRY")[2]
    np.testing.assert_allclose(rotation._program(*rotation._arguments)[2][0], np.tanh(copies[2]).sum(0), atol=1e-2)
    assert timing.copies_needed(8 << 20) * (8 << 20) >= timing.ROTATED_BYTES
