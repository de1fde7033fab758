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
