"""The errors that Treadle raises on purpose. Each message is one line that names the cause."""


class TreadleError(Exception):
    """Base of every error that Treadle raises on purpose."""


class ModelError(TreadleError):
    """A model cannot be found, read or run: a wrong path, a corrupt file, an unknown family."""


class InputError(TreadleError, ValueError):
    """The caller passed a bad prompt, message, token id, option or file."""


class ResourceError(TreadleError):
    """The machine lacks the memory or disk space for what was asked."""


class QueueFullError(TreadleError):
    """A manager has as many requests waiting as it may. Try again later."""


def caused_by(what: str, cause: BaseException) -> TreadleError:
    """Wraps an unexpected exception as a request's error, which says that `what` failed."""
    error = TreadleError(f"{what} failed: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
