"""Keeps the Hub's timeouts within what its HTTP client can wait for."""

from huggingface_hub import constants

_LONGEST_SECONDS = (2**31 - 1) // 1000


def cap_hub_timeouts() -> None:
    """httpcore2 2.19 cannot connect if a timeout overflows 32 bits of milliseconds, as one that means "never" does."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _LONGEST_SECONDS))
