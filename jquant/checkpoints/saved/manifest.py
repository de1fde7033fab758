"""The content of jquant.json."""

from collections.abc import Collection
from typing import Annotated, Any, Final, Literal

import pydantic

from jquant.checkpoints.files import Files, check_inside
from jquant.checkpoints.formats.base import Settings, Size
from jquant.checkpoints.shards import WEIGHTS
from jquant.errors import CheckpointError, UnsupportedModelError
from jquant.nn.rounding import Grid, RangeRule
from jquant_kernels import Activations
from jquant_kernels.qarray import CodeKind

MANIFEST = "jquant.json"
FORMAT_VERSION: Final = 2


class _Entry(Settings, frozen=True, extra="forbid", strict=True):
    """An unknown key may change the arithmetic, so it is never passed over."""


class Codes(_Entry, frozen=True):
    columns: Size
    bits: int
    kind: CodeKind
    group_size: Size | None
    group_axis: Literal["input", "output"]
    zero: Literal["point", "shift"] | None


class Static(_Entry, frozen=True):
    type: Literal["static"] = "static"
    grid: Grid
    has_zero: bool


class Dynamic(_Entry, frozen=True):
    type: Literal["dynamic"] = "dynamic"
    grid: Grid
    rule: RangeRule
    group_size: Size | None
    per_tensor: bool


class PartEntry(_Entry, frozen=True):
    """Attributes:
    codes: None for a float weight.
    """

    codes: Codes | None
    has_order: bool
    inputs: Annotated[Static | Dynamic, pydantic.Field(discriminator="type")] | None
    outputs: Static | None


class LayerEntry(_Entry, frozen=True):
    activations: Activations
    parts: Annotated[list[PartEntry], pydantic.Field(min_length=1)]


class Manifest(_Entry, frozen=True):
    """Attributes:
    quantized: the layers that are more than a float array, by path.
    shards: the digest of each, which tells it from another save's shard of that name.
    files: what jquant wrote beside the shards and this file.
    """

    format_version: Literal[1, 2]
    family: str | None
    spec: dict[str, Any]
    quantized: dict[str, LayerEntry]
    shards: dict[str, str]
    files: list[str]

    @property
    def all_files(self) -> list[str]:
        return [MANIFEST, *self.shards, *self.files]


def other_weights(files: Files, ours: Collection[str]) -> list[str]:
    """Another tool's weights in the same folder, which would leave it unclear which model the folder holds."""
    return [name for name in files.names_in("") if name in WEIGHTS and name not in ours]


def read_manifest(files: Files) -> Manifest | None:
    """None if jquant did not save these files."""
    # Whoever downloads a saved model gets the list of its files, so a cache without one holds another kind.
    if not files.is_listed:
        return None
    content = files.read_json(MANIFEST)
    if content is None:
        return None
    version, what = content.get("format_version"), f"{MANIFEST} of {files.source}"
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{what} has no valid format_version, so it is damaged.")
    if version > FORMAT_VERSION:
        raise UnsupportedModelError(
            f"{what} has format version {version}, and this jquant reads up to {FORMAT_VERSION}; upgrade jquant."
        )
    manifest = Manifest.parse(content, what)
    for name in manifest.all_files:
        check_inside(name, what)
    return manifest
