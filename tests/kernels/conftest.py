import pytest

from jquant_kernels.dispatch import table


@pytest.fixture(autouse=True)
def table_path(tmp_path, monkeypatch):
    """Keeps the developer's own tuning table out of the tests, and theirs out of it."""
    path = tmp_path / "tables" / "tuned.json"
    monkeypatch.setenv(table.PATH_VARIABLE, str(path))
    return path
