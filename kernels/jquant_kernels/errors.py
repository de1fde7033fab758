"""The root of every error that a user can cause."""


class JQuantError(Exception):
    """A mistake in what jquant was given. The message names the cause and the cure."""


class OperandError(JQuantError, ValueError):
    """An array, format or option that an operation cannot take."""


class TuningError(JQuantError):
    """The tuning table cannot be written."""


class KernelWarning(RuntimeWarning):
    """A kernel or a tuning table was set aside. Results stay right, but may come more slowly."""
