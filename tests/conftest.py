import os
from pathlib import Path

import jax
import pytest

# A developer's own tuning must not choose the kernels under test.
os.environ["JQUANT_TUNING_TABLE"] = str(Path(__file__).with_name("no-tuning.json"))
# Tests also call the Hub's client directly, where `cap_hub_timeouts` does not protect them.
if float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 3600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"This test must run, but it was skipped: {report.longrepr}"
    return report
