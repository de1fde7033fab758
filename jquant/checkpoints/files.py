"""The files of a checkpoint, in a folder or on the Hub."""

import dataclasses
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from jquant.errors import CheckpointError, ModelNotFoundError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Files:
    """A folder or a Hub repository. A file is downloaded when it is first asked for, and no others are."""

    source: str
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = dataclasses.field(default=None, repr=False)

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
            raise ModelNotFoundError(f"Expected a Hub name or a folder, not {source!r:.80}.")
        path = Path(source).expanduser()
        if path.is_dir():
            if revision is not None:
                raise ModelNotFoundError(f"{source} is a folder, so it has no revision {revision!r}.")
            return cls(source=str(path.resolve()), subfolder=subfolder)
        if path.exists():
            raise ModelNotFoundError(f"{source} is a file; give the folder that holds it and its config.json.")
        if not isinstance(source, str) or source.startswith((".", "~")) or path.is_absolute():
            raise ModelNotFoundError(f"There is no folder {source}.")
        return cls(source=source, revision=revision, subfolder=subfolder, token=token)

    def find(self, name: str) -> Path | None:
        """The file on this machine, or None if the checkpoint has none of that name."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name:
            raise CheckpointError(f"{self.source} names the file {name!r}, which is outside its folder.")
        if Path(self.source).is_absolute():
            path = Path(self.source, self.subfolder or "", name)
            return path if path.is_file() else None
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.source, name, revision=self.revision, subfolder=self.subfolder, token=self.token
                )
            )
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and name != "config.json":
                # Offline, a file that is not in the cache counts as absent.
                return None
            raise ModelNotFoundError(
                f"{self.source!r} is no folder, and the Hub did not give its {name}. Check the name and the revision, "
                f"the connection, and for a private or gated model the token. ({' '.join(str(error).split())[:200]})"
            ) from error

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.find(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{name} of {self.source} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise CheckpointError(f"{name} of {self.source} must hold a JSON object.")
        return content
