from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The reference checkpoints and data, which lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    assert folder.is_dir(), f"Tests marked `shared` need {folder}."
    return folder
