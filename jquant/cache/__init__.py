"""The state that a decoder carries from one call to the next."""

from jquant.cache.state import Cache
from jquant.cache.windows import REWINDABLE, Window

__all__ = ["REWINDABLE", "Cache", "Window"]
