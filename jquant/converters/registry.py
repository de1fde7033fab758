"""The families that jquant knows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jquant import specs
from jquant.checkpoints.configs import with_defaults
from jquant.checkpoints.source import Source
from jquant.checkpoints.tensors import Tensors
from jquant.converters.rules import Rules
from jquant.errors import CheckpointError, JQuantError, UnsupportedModelError


@dataclasses.dataclass(frozen=True)
class Conversion:
    """Attributes:
    rules: from the path of each of the model's layers to its sources. Rules for layers it lacks are passed over.
    ignored: globs of tensors that inference does not need.
    """

    spec: specs.ModelSpec
    rules: Rules
    ignored: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What a converter is given.

    Attributes:
        config: transformers' config object, or what the family's `read_config` returns.
        task: the value in the family's `architectures` for this checkpoint's class.
        written: config.json as it stands, for the few values that transformers overwrites.
    """

    config: Any
    written: Mapping[str, Any]
    task: str
    tensors: Source


type Converter = Callable[[Checkpoint], Conversion]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architectures: Mapping[str, str]
    prefixes: tuple[str, ...]
    convert: Converter
    read_config: Callable[[dict[str, Any]], Any] | None


FAMILIES: dict[str, Family] = {}


def register(
    model_type: str,
    architectures: Mapping[str, str],
    *,
    prefixes: tuple[str, ...] = ("model.",),
    read_config: Callable[[dict[str, Any]], Any] | None = None,
) -> Callable[[Converter], Converter]:
    """Decorates the converter for checkpoints whose config.json has this `model_type`.

    Args:
        architectures: the class names that it converts, each with a task name for the converter. The first is the
            default.
        prefixes: what may stand before the tensor names in its rules.
        read_config: makes the converter's config from config.json, for a type that transformers does not know.
    """

    def add(convert: Converter) -> Converter:
        FAMILIES[model_type] = Family(
            model_type=model_type,
            architectures=architectures,
            prefixes=prefixes,
            convert=convert,
            read_config=read_config,
        )
        return convert

    return add


def find_family(config: dict[str, Any]) -> tuple[Family, str]:
    """The family and the task for a config.json."""
    model_type, named = config.get("model_type"), config.get("architectures") or []
    if not isinstance(named, list) or not all(isinstance(name, str) for name in named):
        raise CheckpointError(f"`architectures` in config.json must be a list of class names, not {named!r}.")
    if model_type is None:
        model_type = next((f.model_type for f in FAMILIES.values() if set(named) & set(f.architectures)), None)
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UnsupportedModelError(
            f"The architecture {', '.join(named) or 'of this checkpoint'} (model_type {model_type!r}) is not "
            f"supported. Supported model types: {', '.join(sorted(FAMILIES))}."
        )
    family = FAMILIES[model_type]
    architecture = (named or list(family.architectures))[0]
    if architecture not in family.architectures:
        raise UnsupportedModelError(
            f"The architecture {architecture} is not supported. For {model_type}: {', '.join(family.architectures)}."
        )
    return family, family.architectures[architecture]


def convert(config: dict[str, Any], tensors: Tensors) -> tuple[Conversion, Source]:
    family, task = find_family(config)
    source = Source(tensors, family.prefixes)
    try:
        parsed = family.read_config(config) if family.read_config else with_defaults(config, family.model_type)
        return family.convert(Checkpoint(parsed, config, task, source)), source
    except JQuantError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"config.json does not describe a {family.model_type} model: {error!r}") from error
