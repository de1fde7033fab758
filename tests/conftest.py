import gc
import os
from pathlib import Path

import jax
import pytest

# A developer's own tuning must not choose the kernels under test.
os.environ["JQUANT_TUNING_TABLE"] = str(Path(__file__).with_name("no-tuning.json"))
# Tests also call the Hub's client directly, where `cap_hub_timeouts` does not protect them.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"
# Imports and traces make millions of objects that last, and the default would visit them over and over.
gc.set_threshold(100_000)

# These compare bits or bound roundings on the CPU, and LLVM's optimizations can change both.
_ARITHMETIC = (
    "tests/checkpoints/",
    "tests/kernels/cpu/",
    "tests/kernels/dispatch/",
    "tests/kernels/test_qarray.py",
    "tests/quantization/test_quantize.py",
    "tests/quantization/test_rounding.py",
)
# These measure a process as users run it.
_PROCESSES = ("tests/test_memory.py", "tests/test_startup.py")


@pytest.fixture(scope="session")
def shared():
    """The reference checkpoints and data, which lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    assert folder.is_dir(), f"Tests marked `shared` need {folder}."
    return folder


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")


def pytest_configure(config):
    # The GPU interpreter needs the threads that these devices bring. Other tests expect one device, as users have.
    if config.option.markexpr == "gpu_interpreter" and "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", 10)


def _needs_optimized_code(item):
    markers = {marker.name for marker in item.iter_markers()}
    if markers & {"hub", "gpu_compiler"} or item.nodeid.startswith(_PROCESSES):
        return True
    return item.nodeid.startswith(_ARITHMETIC) and not markers & {"slow", "shared", "gpu_interpreter"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Tiny models spend their time compiling, and LLVM's optimizations are half of that. XLA's own passes still run."""
    is_quick = not _needs_optimized_code(item)
    jax.config.update("jax_disable_most_optimizations", is_quick)
    # Only this one is in the keys of JAX's caches, so it keeps the two kinds of program apart.
    jax.config.update("jax_optimization_level", "O0" if is_quick else "UNKNOWN")
    # For the processes that the test starts.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(is_quick)
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"This test must run, but it was skipped: {report.longrepr}"
    return report
