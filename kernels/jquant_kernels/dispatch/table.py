"""The kernels that measured fastest, by device: a file in the package, and the user's own, which overrides it.

A file is JSON: `{device: {call: kernel}}`. An entry only ever picks among kernels that are valid for its call, so no
entry can change a result.
"""

import functools
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax

from jquant_kernels.disk_cache import cache_folder
from jquant_kernels.dispatch.backends import is_interpreted
from jquant_kernels.errors import KernelWarning, TuningError

SHIPPED_PATH = Path(__file__).with_name("tuned.json")
PATH_VARIABLE = "JQUANT_TUNING_TABLE"


def user_path() -> Path:
    if path := os.environ.get(PATH_VARIABLE):
        return Path(path)
    return cache_folder() / "tuned.json"


def device_name() -> str:
    return "interpreter" if is_interpreted() else jax.local_devices()[0].device_kind


def find(key: str) -> tuple[str, Path] | None:
    """The kernel for a call on this device, and the file that names it."""
    for path in (user_path(), SHIPPED_PATH):
        if name := _read(path).get(device_name(), {}).get(key):
            return name, path
    return None


def entries() -> list[dict[str, str]]:
    """All that `find` can give on this device."""
    return [_read(path).get(device_name(), {}) for path in (user_path(), SHIPPED_PATH)]


def store(device: str, kernels: Mapping[str, str]) -> Path:
    """Adds entries to the user's table. Readers see the old file or the new one, never a part of it."""
    path = user_path()
    _read.cache_clear()
    table = {**_read(path)}
    table[device] = {**table.get(device, {}), **kernels}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n", encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise TuningError(f"Cannot write {path} ({error}); set {PATH_VARIABLE} to a file that can be.") from error
    _read.cache_clear()
    # Traced programs hold the old choices.
    jax.clear_caches()
    return path


@functools.cache
def _read(path: Path) -> dict[str, dict[str, str]]:
    try:
        table = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(table, dict) or not all(
            isinstance(entries, dict) and all(isinstance(name, str) for name in entries.values())
            for entries in table.values()
        ):
            raise ValueError("it does not map devices to calls to kernels")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        message = f"Ignoring the tuning table {path} ({error}). `jquant bench MODEL --tune` writes a new one."
        warnings.warn(message, KernelWarning, stacklevel=1)
        return {}
    return table
