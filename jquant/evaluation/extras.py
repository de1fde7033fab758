import importlib
from typing import Any

from jquant.errors import JQuantError


class MissingExtraError(JQuantError, ImportError):
    """A library that only evaluation needs is not installed."""


def require(module: str, purpose: str) -> Any:
    """Imports a module of the `eval` extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. In jquant's checkout: pip install '.[eval]'"
        ) from error
