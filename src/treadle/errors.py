"""The errors that Treadle raises on purpose. Each message is one line that names the cause."""


class TreadleError(Exception):
    """Base of every error that Treadle raises on purpose."""


class ModelError(TreadleError):
    """A model cannot be found, read or run: a wrong path, a corrupt file, an unknown family."""


class InputError(TreadleError, ValueError):
    """The caller passed a bad prompt, message, token id, option or file."""


class ResourceError(TreadleError):
    """The machine lacks the memory or disk space for what was asked."""
