"""Keeps what is slow to make in the user's cache folder. A cache that is damaged or cannot be written only costs time.

Entries hold machine code, so their folders are private to the user.
"""

import contextlib
import dataclasses
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    # Imported here, so that the GPU and TPU kernels run from a bare checkout without it.
    import platformdirs

    return platformdirs.user_cache_path("jquant")


@dataclasses.dataclass(frozen=True)
class DiskCache:
    """One subfolder. A key must hold everything that its content depends on.

    Attributes:
        most_bytes: above this, the entries that were used longest ago are removed.
    """

    name: str
    most_bytes: int = 512 << 20

    def read(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        content = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] != _checksum(path, content):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return content

    def write(self, key: bytes, content: bytes) -> None:
        """Other processes see the whole entry or none."""
        path = self._path(key)
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(_checksum(path, content) + content)
                draft.replace(path)
            self._trim(path.parent)

    def _path(self, key: bytes) -> Path:
        return cache_folder() / self.name / hashlib.sha256(key).hexdigest()

    def _trim(self, folder: Path) -> None:
        entries = [(entry.stat(), entry) for entry in os.scandir(folder) if entry.is_file()]
        kept = 0
        for status, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
            kept += status.st_size
            if kept > self.most_bytes:
                Path(entry).unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
