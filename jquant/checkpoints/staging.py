"""Replaces a set of files in a folder all at once, and touches no others.

The new files are written to `.jquant-staging/partial`. Renaming that to `ready` is the commit: before it the folder is
as it was, and after it whoever opens the folder next can finish moving the files into place.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from jquant.errors import SaveError

_STAGING = ".jquant-staging"
_OBSOLETE = "obsolete.json"


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder for the new files, which `commit` moves into `folder`. Only one writer has it at a time."""
    staging, is_new = folder / _STAGING, not folder.exists()
    if staging.is_symlink():
        raise SaveError(f"{staging} is a link, which jquant did not make; remove it, or choose another folder.")
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(staging / "lock", timeout=0):
            try:
                finish_replacing(folder)
                shutil.rmtree(staging / "partial", ignore_errors=True)
                (staging / "partial").mkdir()
                yield staging / "partial"
            finally:
                if not (staging / "ready").exists():
                    shutil.rmtree(staging, ignore_errors=True)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()
    except filelock.Timeout as error:
        raise SaveError(f"Another process is saving to {folder}; wait for it, or choose another folder.") from error
    except OSError as error:
        raise SaveError(f"{folder} cannot be written: {error.strerror or error}. Nothing in it was lost.") from error


def check_room(folder: Path, names: Collection[str], ours: Collection[str]) -> None:
    """Refuses if writing `names` would replace anything but the files in `ours`, or would leave the folder."""
    for name in names:
        path = folder / name
        blocked = any(_is_no_folder(folder / parent) for parent in Path(name).parents[:-1])
        if blocked or path.is_dir() or (os.path.lexists(path) and name not in ours):
            raise SaveError(f"{path} is in the way, and jquant did not write it; move it, or choose another folder.")


def commit(folder: Path, ours: Collection[str]) -> None:
    """Puts the staged files in place of those in `ours`."""
    staging = folder / _STAGING
    names = _files_in(staging / "partial")
    check_room(folder, {*names, *ours}, ours)
    (staging / _OBSOLETE).write_text(json.dumps(sorted(set(ours) - set(names))))
    for path in (*(staging / "partial").rglob("*"), staging / _OBSOLETE, staging / "partial"):
        sync(path)
    (staging / "partial").rename(staging / "ready")
    sync(staging)
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Completes a committed replacement. It can be repeated, and can run beside the writer."""
    staging = folder / _STAGING
    ready = staging / "ready"
    if not os.path.isdir(ready):  # noqa: PTH112  (unlike Path.is_dir, it never raises)
        return
    try:
        with contextlib.suppress(FileNotFoundError):
            obsolete = json.loads((staging / _OBSOLETE).read_bytes())
            # The folder may come from elsewhere, so no name and no link may lead out of it.
            inside = folder.resolve()
            if ready.resolve() != inside / _STAGING / "ready":
                raise ValueError("it is a link")
            moved = _files_in(ready)
            if not all((folder / name).parent.resolve().is_relative_to(inside) for name in (*moved, *obsolete)):
                raise ValueError("it names files outside the folder")
            for name in moved:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    (ready / name).replace(folder / name)
            for name in obsolete:
                (folder / name).unlink(missing_ok=True)
            sync(folder)
            shutil.rmtree(ready, ignore_errors=True)
    except (OSError, TypeError, ValueError) as error:
        raise SaveError(f"A save was interrupted, and {ready} cannot be moved into {folder}: {error}") from error


def _is_no_folder(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
