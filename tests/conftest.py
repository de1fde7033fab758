import os
from pathlib import Path

import pytest

# A developer's own tuning must not choose the kernels under test.
os.environ["JQUANT_TUNING_TABLE"] = str(Path(__file__).with_name("no-tuning.json"))


@pytest.fixture(scope="session")
def shared():
    """The reference checkpoints and data, which lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    assert folder.is_dir(), f"Tests marked `shared` need {folder}."
    return folder


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome, report.longrepr = "failed", f"This test must run, but it was skipped: {report.longrepr}"
    return report
