"""Maps checkpoints to specs and rules. Nothing outside this package knows a family's name."""

import importlib
import pkgutil

from jquant.converters import families
from jquant.converters.registry import FAMILIES, Checkpoint, Conversion, register

for _module in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_module.name}")

__all__ = ["FAMILIES", "Checkpoint", "Conversion", "register"]
