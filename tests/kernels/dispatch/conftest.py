import jax
import pytest

from jquant_kernels.backend import Kernel
from jquant_kernels.cpu import CpuBackend
from jquant_kernels.dispatch import selection, selfcheck

_TEST = jax.make_user_context()


@pytest.fixture
def own_traces():
    """Keeps the choices that a test provokes out of the traces that others reuse, and theirs out of it."""
    with _TEST(object()):
        yield


@pytest.fixture
def on_hardware(monkeypatch, own_traces):
    """Makes every backend count as a chip that no kernel has met yet."""
    monkeypatch.setattr(selection, "is_on_hardware", lambda name: True)
    monkeypatch.setattr("jquant_kernels.dispatch.explain.is_on_hardware", lambda name: True)
    monkeypatch.setattr(selfcheck, "_passed", set())
    monkeypatch.setattr(selfcheck, "_failed", {})


@pytest.fixture
def offer(monkeypatch, own_traces):
    """`offer(operation, name=change)` replaces the CPU's candidates with `change(result, *operands)` of its kernel."""

    def replace(operation, **changes):
        original = getattr(CpuBackend, operation)

        def candidates(*arguments):
            real = original(*arguments)[0]
            return [
                Kernel(name, lambda *operands, change=change: change(real.run(*operands), *operands))
                for name, change in changes.items()
            ]

        monkeypatch.setattr(CpuBackend, operation, candidates)

    return replace
