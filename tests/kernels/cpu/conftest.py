import pytest

from jquant_kernels.cpu import CpuBackend


@pytest.fixture
def backend():
    return CpuBackend()
