import pytest
from jax.experimental.pallas import tpu as pltpu

from jquant_kernels.tpu import TpuBackend


@pytest.fixture
def backend(capsys):
    """The interpreted backend. Older interpreters only print the races that they find, so this fails on one."""
    yield TpuBackend(interpret=True)
    pltpu.reset_tpu_interpret_mode_state()
    assert "RACE DETECTED" not in capsys.readouterr().out
