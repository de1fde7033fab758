"""The files that travel with a model's weights: tokenizer, processor and sentence-transformers' modules."""

import fnmatch
import posixpath
from collections.abc import Iterable
from pathlib import Path

from jquant.checkpoints.configs import TEMPLATES_FOLDER, TOKENIZER_FILES, TOKENIZER_SETTINGS
from jquant.checkpoints.files import Files, check_inside
from jquant.checkpoints.saved.manifest import read_manifest
from jquant.errors import CheckpointError

_PATTERNS = (
    *TOKENIZER_FILES,
    *TOKENIZER_SETTINGS,
    *("preprocessor_config.json", "processor_config.json"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
)


def companion_files(files: Files, extra: Iterable[str] = ()) -> dict[str, Path]:
    """Each such file of a checkpoint, and those named in `extra`, by its name in the saved folder."""
    names = [name for name in files.names_in("") if any(fnmatch.fnmatchcase(name, glob) for glob in _PATTERNS)]
    for folder in (TEMPLATES_FOLDER, *_module_folders(files)):
        names += files.names_in(folder)
    if (manifest := read_manifest(files)) is not None:
        names += [name for name in manifest.files if files.find(name)]
    found = {name: files.require(name) for name in names}
    for name in extra:
        if (path := files.find(name)) is None:
            raise CheckpointError(f"{files.source} has no file {name} to copy.")
        found[posixpath.normpath(name)] = path
    return found


def _module_folders(files: Files) -> list[str]:
    folders = []
    for module in files.read_json("modules.json", list) or ():
        if not isinstance(module, dict) or not isinstance(module.get("path"), str):
            raise CheckpointError(f"Each entry in modules.json of {files.source} needs a path.")
        check_inside(module["path"], f"modules.json of {files.source}")
        folders.append(posixpath.normpath(module["path"]))
    # The top folder is the model itself.
    return [folder for folder in folders if folder != "."]
