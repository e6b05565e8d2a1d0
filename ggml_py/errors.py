"""Every error is an `Error`, and also the built-in kind that a caller expects."""


class Error(Exception):
    """Base of everything that ggml_py raises."""


class InvalidArgument(Error, ValueError):
    """A shape, size, name or value that makes no sense where it was given."""


class MissingFeed(InvalidArgument):
    """An input that a model needs was not given."""


class InvalidType(Error, TypeError):
    """An argument of the wrong Python type or element type."""


class InvalidModel(Error, ValueError):
    """A file that is damaged, or is not the format it was opened as."""


class NotAModel(InvalidModel):
    """A file that does not even parse as a model."""


class FileNotFound(Error, FileNotFoundError):
    """A model, or a file that it refers to, is absent."""


class WriteError(Error, OSError):
    """A file could not be written. What was in its place is still there."""


class OutOfRange(Error, IndexError):
    """An index beyond the axis that it selects from."""


class Unsupported(Error, NotImplementedError):
    """Valid input that this library, or this device, cannot run."""


class InvalidState(Error, RuntimeError):
    """An object used before it is ready or after it was closed."""


class DeviceError(Error, RuntimeError):
    """A device is absent, was lost, or failed."""


class OutOfMemory(Error, MemoryError):
    """Host or device memory ran out."""


class InternalError(Error, RuntimeError):
    """A bug in ggml_py, if only a missing check. The exception behind it is its `__cause__`."""


# Ours, and what Python and numpy raise from code that is wrong or lacks a check.
BAD_VALUES = (Error, MemoryError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def blamed(place: str, error: Exception) -> Error:
    """One of `BAD_VALUES` as an error that says where it arose. Only a check of ours can put the blame on an input."""
    prefix = f"{place}: " if place else ""
    if isinstance(error, Error):
        return type(error)(f"{prefix}{error}")
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{prefix}{str(error) or 'memory ran out'}")
    return InternalError(f"{prefix}a bug in ggml_py; please report it: {type(error).__name__}: {printable(str(error))}")


def printable(text: str | bytes) -> str:
    """Text from a file, with nothing in it that could steer a terminal."""
    text = text if isinstance(text, str) else text.decode(errors="backslashreplace")
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
