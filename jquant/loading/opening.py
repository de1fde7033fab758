"""Opens any source as a spec, rules and lazy tensors."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from jquant import specs
from jquant.checkpoints import formats
from jquant.checkpoints.configs import generation_settings, read_config
from jquant.checkpoints.files import Files
from jquant.checkpoints.limits import check_config
from jquant.checkpoints.saved import layers as saved_layers
from jquant.checkpoints.saved.manifest import Manifest, other_weights, read_manifest
from jquant.checkpoints.saved.spec_json import from_json, to_json
from jquant.checkpoints.shards import open_tensors
from jquant.checkpoints.source import Source
from jquant.checkpoints.tensors import LazyTensor, from_state_dict, open_safetensors
from jquant.converters.registry import convert, find_family
from jquant.converters.rules import Rule
from jquant.errors import CheckpointError, InputError, SchemeError, UnsupportedModelError
from jquant.models import Origin
from jquant_kernels import Activations


@runtime_checkable
class TorchModel(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


type Location = str | os.PathLike[str]
type ModelSource = Location | TorchModel | Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Opened:
    """Attributes:
    rules: None if the tensors already have the layers' paths.
    activations: what a saved model's quantized layers do with their inputs, by path.
    keeps_rounded_inputs: see `Format`.
    """

    spec: specs.ModelSpec
    origin: Origin
    source: Source
    rules: Mapping[str, Rule] | None = None
    ignored: tuple[str, ...] = ()
    activations: Mapping[str, Activations] = dataclasses.field(default_factory=dict)
    keeps_rounded_inputs: bool = False


def open_source(
    source: ModelSource,
    *,
    config: Any = None,
    needs_floats: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
) -> Opened:
    """No weights are read yet, and none are downloaded for a model that its config rules out."""
    if isinstance(source, Mapping | TorchModel):
        if isinstance(config, str | os.PathLike):
            files = Files.locate(config, revision=revision, subfolder=subfolder, token=token)
            return _open_foreign(read_config(files), _origin(files), files, source, needs_floats)
        if revision is not None or subfolder is not None:
            raise InputError("A model in memory has no revision or subfolder.")
        return _open_in_memory(source, config, needs_floats)
    if config is not None:
        raise InputError("`config` goes with a state dict; a folder or a Hub model has its own config.json.")
    files = Files.locate(source, revision=revision, subfolder=subfolder, token=token)
    if files.is_listed and "adapter_config.json" in files.names_in(""):
        raise UnsupportedModelError(
            f"{files.source} has an adapter_config.json, and adapters are not applied here; merge it into the model."
        )
    if (manifest := read_manifest(files)) is not None:
        return _open_saved(files, manifest, needs_floats)
    return _open_foreign(read_config(files), _origin(files), files, None, needs_floats)


def origin_files(origin: Origin, token: str | bool | None) -> Files | None:
    if origin.source is None:
        return None
    return Files.locate(origin.source, revision=origin.revision, subfolder=origin.subfolder, token=token)


def _origin(files: Files) -> Origin:
    return Origin(source=files.source, revision=files.revision, subfolder=files.subfolder)


def _open_in_memory(source: TorchModel | Mapping[str, Any], config: Any, needs_floats: bool) -> Opened:
    given = getattr(source, "config", None) if config is None else config
    try:
        content = json.loads(json.dumps(given) if isinstance(given, Mapping) else given.to_json_string(use_diff=False))  # type: ignore[union-attr]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            "Weights in memory need `config`: a transformers config, its JSON as a dict, or a folder or Hub name."
        ) from error
    # The config may still name the head that the model was saved with.
    if classes := [kind.__name__ for kind in type(source).__mro__ if kind.__module__.startswith("transformers")]:
        content["architectures"] = classes[:1]
    name = getattr(given, "name_or_path", None) or None
    is_folder = name is not None and Path(name).is_dir()
    origin = Origin(
        source=str(Path(name).resolve()) if name and is_folder else name,
        revision=None if is_folder else getattr(given, "_commit_hash", None),
    )
    return _open_foreign(content, origin, None, source, needs_floats)


def _open_foreign(
    config: dict[str, Any],
    origin: Origin,
    files: Files | None,
    in_memory: TorchModel | Mapping[str, Any] | None,
    needs_floats: bool,
) -> Opened:
    check_config(config)
    family, _ = find_family(config)
    format = formats.declared_format(config)
    _check_floats(origin, needs_floats and format is not None)
    if in_memory is None:
        assert files is not None
        tensors = open_tensors(files)
    else:
        tensors = from_state_dict(in_memory if isinstance(in_memory, Mapping) else in_memory.state_dict())
    format = format or formats.undeclared_format(tensors, files)
    _check_floats(origin, needs_floats and format is not None)
    conversion, source = convert(config, tensors if format is None else formats.decoded(tensors, format))
    # This checks the type and range of each value that came from the config.
    spec = from_json(to_json(conversion.spec))
    generation = {}
    if spec.decoder is not None and isinstance(spec.head, specs.LanguageHead):
        if (own := getattr(in_memory, "generation_config", None)) is not None:
            written = json.loads(own.to_json_string())
        else:
            written = files and files.read_json("generation_config.json")
        generation = generation_settings(written, config)
    return Opened(
        spec=spec,
        origin=_described(origin, family.model_type, config, generation),
        source=source,
        rules=conversion.rules,
        ignored=conversion.ignored,
        keeps_rounded_inputs=format is not None and format.keeps_rounded_inputs,
    )


def _open_saved(files: Files, manifest: Manifest, needs_floats: bool) -> Opened:
    spec, origin = from_json(manifest.spec), _origin(files)
    _check_floats(origin, needs_floats and bool(manifest.quantized))
    if others := other_weights(files, manifest.files):
        raise CheckpointError(f"{files.source} holds both a model that jquant saved and {others[0]}; remove one.")
    documents = ("config.json", "generation_config.json")
    config, generation = (files.read_json(name) or {} for name in documents if files.require(name))
    tensors: dict[str, LazyTensor] = {}
    for shard, digest in manifest.shards.items():
        found = open_safetensors(files.require(shard), digest)
        if repeated := found.keys() & tensors.keys():
            raise CheckpointError(f"{files.source} has {min(repeated)} in two shards, so it is damaged.")
        tensors |= found
    return Opened(
        spec=spec,
        origin=_described(origin, manifest.family, config, generation),
        source=Source(saved_layers.decoded(tensors, manifest), ()),
        activations={path: entry.activations for path, entry in manifest.quantized.items()},
    )


def _described(origin: Origin, family: str | None, config: dict[str, Any], generation: dict[str, Any]) -> Origin:
    return dataclasses.replace(
        origin, family=family, config_json=json.dumps(config), generation_json=json.dumps(generation, sort_keys=True)
    )


def _check_floats(origin: Origin, is_violated: bool) -> None:
    if is_violated:
        raise SchemeError(
            f"{origin.source or 'The model'} is already quantized, and a second rounding would add to its errors. "
            "Load it as it is, or start from the float model."
        )
