"""Right kernels pass their check, and wrong ones never reach a result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jquant_kernels as kernels
from jquant_kernels import AttentionOptions, KernelWarning, KeyValues, QFormat
from jquant_kernels.backend import Declined, Kernel
from jquant_kernels.dispatch import fallbacks, selection, selfcheck
from jquant_kernels.dispatch.backends import get_backend
from jquant_kernels.samples import abstract, random_values, random_weight, relative_error
from tests.kernels.test_qarray import decoded

pytestmark = [pytest.mark.usefixtures("on_hardware"), pytest.mark.filterwarnings("error::jquant_kernels.KernelWarning")]

TABLE = QFormat(bits=4, kind="table", group_size=32)
# More rows than a sample has.
WEIGHT = random_weight((400, 32), TABLE)
OPTIONS = AttentionOptions(scale=1.0)


def is_whole(weight):
    return (weight.table == jnp.rint(weight.table)).all()


def unfinished(result, *_):
    return jax.ffi.ffi_call("no_such_kernel", abstract(result))(result)


def untraceable(*_):
    raise NotImplementedError("no lowering")


FAULTS = {
    "slightly-off": (lambda y, *_: y * 1.001, "disagrees"),
    "one-nan": (lambda y, *_: y.at[0, -1].set(jnp.nan), "disagrees"),
    "wrong-block": (lambda y, *_: y.at[:, 256:].set(y[:, :144]), "disagrees"),
    "whole-tables": (lambda y, x, weight, *_: jnp.where(is_whole(weight), -y, y), "disagrees"),
    "other-tables": (lambda y, x, weight, *_: jnp.where(is_whole(weight), y, -y), "disagrees"),
    "wrong-dtype": (lambda y, *_: y.astype(jnp.bfloat16), "gives bfloat16"),
    "no-compile": (unfinished, "fails with"),
    "no-trace": (untraceable, "fails with NotImplementedError: no lowering"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_kernel_gives_way_to_xla_with_one_warning(offer, name):
    change, message = FAULTS[name]
    offer("matmul", **{name: change})
    weight, x = kernels.pack(WEIGHT, "cpu"), random_values((2, 32), np.float32)

    @jax.jit
    def model(x, weight):
        return jax.vmap(lambda row: kernels.matmul(row, weight, activations="float"))(x)

    with pytest.warns(KernelWarning, match=f"{name} for `[^`]*` {message}") as caught:
        actual = model(x, weight)
    assert len(caught) == 1
    np.testing.assert_allclose(actual, x @ decoded(WEIGHT).T, atol=1e-5)
    explanation = kernels.explain(weight, 5, activations="float")
    assert explanation.kernel == "xla" and message in explanation.reason


def test_one_wrong_output_among_many_is_found(offer):
    offer("matmul", last=lambda y, *_: y.at[-1, -1].add(1))
    weight = kernels.pack(random_weight((4000, 32), QFormat(bits=8)), "cpu")
    with pytest.warns(KernelWarning, match="disagrees"):
        assert kernels.explain(weight, 100, jnp.bfloat16, "float").kernel == "xla"


def test_attention_that_reads_unfilled_slots_is_found(offer):
    offer("attention", greedy=lambda y, q, cache, ends, _: fallbacks.attention(q, cache, ends + 1, None, OPTIONS))
    cache, queries = KeyValues.zeros(1, 1, 8, 16, jnp.float32), np.ones((1, 1, 4, 16), np.float32)
    with pytest.warns(KernelWarning, match="greedy.*disagrees"):
        jax.eval_shape(lambda: kernels.attention(queries, cache, np.array([3]), OPTIONS, backend="cpu"))


def test_verify_checks_at_load_and_never_again(monkeypatch):
    trials, trial = [], selfcheck.Trial
    monkeypatch.setattr(selfcheck, "Trial", lambda call: trials.append(call.key) or trial(call))
    for seed in range(2):
        weight = kernels.pack(random_weight(WEIGHT.shape, TABLE, seed=seed), "cpu")
        kernels.verify(weight, jnp.float32)
        assert trials == ["cpu matmul table4/g32 400x32 float32>float32 rows<=1 rounded"]
    kernels.matmul(np.ones((1, 1, 32), np.float32), weight)
    assert kernels.explain(weight).reason == "heuristic; checked on this device" and len(trials) == 1


def test_a_kernel_that_cannot_be_checked_is_not_used(monkeypatch):
    monkeypatch.setattr(selfcheck, "Trial", untraceable)
    with pytest.warns(KernelWarning, match="cannot be checked"):
        assert kernels.explain(kernels.pack(WEIGHT, "cpu")).kernel == "xla"


def every_operation(backend):
    """The calls of a layer that is larger than a sample along each axis that repeats."""
    weight, stack = (kernels.pack(random_weight(shape, TABLE), backend) for shape in ((400, 128), (4, 64, 128)))
    int8 = kernels.pack(random_weight((64, 128), QFormat(bits=8)), backend)

    def layer(x, ids):
        heads, cache = x.reshape(6, 1, 2, 64), KeyValues.zeros(6, 2, 64, 64, jnp.int8)
        kernels.matmul(x, weight, jnp.zeros(400))
        kernels.matmul(x, int8, activations="int8")
        kernels.lookup(weight, ids, x.dtype)
        kernels.expert_matmul(x, stack, ids)
        kernels.float_matmul(x, jnp.zeros((128, 400), x.dtype), backend=backend)
        cache = kernels.append(cache, heads, heads, ids, backend=backend)
        kernels.attention(heads, cache, ids, OPTIONS, backend=backend)

    return selection.calls_of(layer, jnp.zeros((6, 128), jnp.bfloat16), jnp.zeros(6, jnp.int32))


@pytest.mark.parametrize(
    ("backend", "count"),
    [
        pytest.param("cpu", 7, marks=pytest.mark.slow),
        pytest.param("tpu", 5, marks=pytest.mark.slow),
        pytest.param("gpu", 5, marks=pytest.mark.gpu_interpreter),
    ],
)
def test_real_kernels_pass(backend, count):
    with kernels.interpreted():
        reasons = [selection.choose(call).reason for call in every_operation(backend)]
    assert reasons.count("heuristic; checked on this device") == count, reasons


def test_prefill_on_a_gpu_tries_cudnn_and_survives_without_it(monkeypatch):
    def declined(*_):
        raise Declined("a prefill")

    monkeypatch.setattr(fallbacks, "is_on_hardware", lambda name: True)
    monkeypatch.setattr(get_backend("gpu"), "attention", declined)
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *_, implementation, **__: untraceable())
    values = random_values((1, 1, 16, 8), jnp.bfloat16)
    cache, queries = KeyValues(keys=0 * values, values=values), np.ones((1, 16, 1, 8), jnp.bfloat16)
    with pytest.warns(KernelWarning, match="cudnn.*fails with.*no lowering"):
        mixed = kernels.attention(queries, cache, np.array([16]), OPTIONS, backend="gpu")
    assert relative_error(mixed[0, -1], values[0].astype(float).mean(1)) < 1e-2


def test_the_check_of_a_large_matrix_allocates_one_packed_copy():
    weight = jax.eval_shape(
        lambda: kernels.pack(
            kernels.QArray.from_codes(jnp.zeros((40_000, 256), jnp.uint8), jnp.float16(1), QFormat(bits=4)), "cpu"
        )
    )
    (call,) = selection.calls_of(kernels.matmul, jnp.zeros((1, 256)), weight)
    real, before, peaks = call.candidates(get_backend("cpu"))[0], sum(each.nbytes for each in jax.live_arrays()), []

    def run(*operands):
        peaks.append(sum(each.nbytes for each in jax.live_arrays()) - before)
        return real.run(*operands)

    assert selfcheck.fault(call, Kernel("watched", run)) is None
    assert weight.nbytes <= max(peaks) < 1.1 * weight.nbytes
