"""The files of a checkpoint, in a folder or on the Hub."""

import contextlib
import dataclasses
import functools
import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, overload

import huggingface_hub
from huggingface_hub import errors as hub_errors
from tqdm.asyncio import tqdm_asyncio

from jquant.checkpoints import limits
from jquant.checkpoints.staging import finish_replacing
from jquant.checkpoints.timeouts import cap_hub_timeouts
from jquant.errors import CheckpointError, ModelNotFoundError

_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Files:
    """A folder, or one commit of a Hub repository. A file is downloaded when it is first asked for, and no others are.

    Attributes:
        listing: the repository's files; None for a folder, or offline with a cache that holds no list.
    """

    source: str
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)
    listing: frozenset[str] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def locate(
        cls,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
    ) -> "Files":
        if not isinstance(source, str | os.PathLike) or source == "":
            raise ModelNotFoundError(f"Expected a Hub name, a folder or a PyTorch model, not {source!r:.80}.")
        path, subfolder = Path(source).expanduser(), subfolder and posixpath.normpath(subfolder)
        if path.is_dir():
            if revision is not None:
                raise ModelNotFoundError(f"{source} is a folder, so it has no revision {revision!r}.")
            finish_replacing(path / (subfolder or ""))
            return cls(source=str(path.resolve()), subfolder=subfolder)
        if path.exists():
            raise ModelNotFoundError(f"{source} is a file; give the folder that holds it and its config.json.")
        if not isinstance(source, str) or source.startswith((".", "~")) or path.is_absolute():
            raise ModelNotFoundError(f"There is no folder {source}.")
        files = cls(source=source, revision=revision, subfolder=subfolder, token=token)
        with files._asking_hub("config.json"):
            files = dataclasses.replace(files, revision=files._commit())
        with contextlib.suppress(hub_errors.CachedRepoTreeNotFoundError):
            listed = huggingface_hub.get_cached_repo_tree(source, revision=files.revision)
            return dataclasses.replace(files, listing=frozenset(file.path for file in listed))
        return files

    @property
    def is_folder(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def is_listed(self) -> bool:
        return self.is_folder or self.listing is not None

    def find(self, name: str) -> Path | None:
        """The file on this machine, or None if the checkpoint certainly has none of that name."""
        check_inside(name, self.source)
        if not self.is_folder:
            return self._download(name)
        path = Path(self.source, self.subfolder or "", name)
        with reading(path):
            if path.is_symlink() and not path.exists():
                raise CheckpointError(f"{path} is a link to a file that is gone; download it again.")
            if not path.is_file():
                return None
            with path.open("rb") as file:
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
        return path

    def require(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise CheckpointError(f"The file {name} of {self.source} is missing; download it again.")
        return path

    def names_in(self, folder: str) -> list[str]:
        """The files in one of the checkpoint's folders, as `find` takes them."""
        check_inside(folder, self.source)
        if self.is_folder:
            root = Path(self.source, self.subfolder or "")
            return sorted(path.relative_to(root).as_posix() for path in (root / folder).glob("*") if path.is_file())
        if self.listing is None:
            raise ModelNotFoundError(f"The cache does not list the files of {self.source}; connect to the Hub once.")
        inside = (path for path in self.listing if (posixpath.dirname(path) or ".") == self._in_repository(folder))
        return sorted(posixpath.relpath(path, self.subfolder or ".") for path in inside)

    @overload
    def read_json(self, name: str) -> dict[str, Any] | None: ...
    @overload
    def read_json[Content](self, name: str, kind: type[Content]) -> Content | None: ...
    def read_json(self, name: str, kind: type = dict) -> Any:
        path = self.find(name)
        if path is None:
            return None
        with reading(path):
            if path.stat().st_size > limits.JSON_BYTES:
                raise CheckpointError(f"{name} of {self.source} is over the limit of {limits.JSON_BYTES:,} bytes.")
            text = path.read_bytes()
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(content, kind):
            raise CheckpointError(f"{name} of {self.source} must hold a JSON {'object' if kind is dict else 'list'}.")
        return content

    def _in_repository(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.subfolder or "", name))

    def _commit(self) -> str:
        """This also keeps the list of files in the cache, which tells absent files from unreachable ones."""
        config = self._in_repository("config.json")
        options: dict[str, Any] = {"revision": self.revision, "token": self.token, "tqdm_class": _NoProgress}
        snapshot = functools.partial(huggingface_hub.snapshot_download, self.source, allow_patterns=glob.escape(config))
        try:
            return Path(snapshot(**options)).name
        except (hub_errors.RevisionNotFoundError, hub_errors.LocalEntryNotFoundError) as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is None or response.status_code != HTTPStatus.NOT_FOUND:
                raise
        # A mirror may call a commit the newest before it has its files. Then a file says which one it has.
        found = Path(huggingface_hub.hf_hub_download(self.source, config, **options))
        return Path(snapshot(**options | {"revision": found.parents[config.count("/")].name})).name

    def _download(self, name: str) -> Path | None:
        name = self._in_repository(name)
        if self.listing is not None and name not in self.listing:
            return None
        if self.listing is None:
            cached = huggingface_hub.try_to_load_from_cache(self.source, name, revision=self.revision)
            if cached is huggingface_hub._CACHED_NO_EXIST:
                return None
        with self._asking_hub(name), contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
            return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self.revision, token=self.token))
        return None

    @contextlib.contextmanager
    def _asking_hub(self, name: str) -> Iterator[None]:
        cap_hub_timeouts()
        try:
            yield
        except Exception as error:
            # The client passes on the errors of HTTP, of Xet and of the disk. Those about headers quote the token.
            reason = re.sub(r"Bearer [^'\"]*", "<token>", " ".join(str(error).split()))
            raise ModelNotFoundError(
                f"{self.source!r} is no folder, and neither the Hub nor its cache gave its {name}. Check the name and "
                f"the revision, the connection, and for a private or gated model the token. ({reason:.200})"
            ) from None


class _NoProgress(tqdm_asyncio):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def check_inside(name: str, owner: str) -> None:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\\" in name or not name.isprintable():
        raise CheckpointError(f"{owner} names the file {name!r:.200}, which is outside its folder.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path!s:.400} cannot be read: {error.strerror or error}.") from error
