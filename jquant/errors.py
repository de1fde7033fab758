"""The errors that a user can cause. Each message names the cause and the cure."""

from jquant_kernels import JQuantError as JQuantError


class ModelNotFoundError(JQuantError):
    """The source is neither a model's folder nor a repository that can be reached."""


class UnsupportedModelError(JQuantError):
    """The architecture, or a setting of it, is not implemented."""


class CheckpointError(JQuantError):
    """A checkpoint's files are damaged, or its tensors contradict its config."""


class SchemeError(JQuantError, ValueError):
    """A quantization scheme is unknown or does not fit the model."""


class InputError(JQuantError, ValueError):
    """Inputs or options that the model cannot take."""


class SaveError(JQuantError):
    """A model cannot be written where it was to go."""


class LogitsError(JQuantError):
    """No token could be picked: the logits were not finite, or every token was ruled out."""
