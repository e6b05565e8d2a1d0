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


# What numpy and Python raise when they are given values that make no sense.
BAD_VALUES = (Error, MemoryError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def blamed(place: str, error: Exception, otherwise: type[Error] = InvalidArgument) -> Error:
    """One of `BAD_VALUES` as an error of ours that says where it arose."""
    prefix = f"{place}: " if place else ""
    if isinstance(error, Error):
        return type(error)(f"{prefix}{error}")
    if isinstance(error, MemoryError):
        return OutOfMemory(f"{prefix}{str(error) or 'memory ran out'}")
    return otherwise(f"{prefix}what it is given does not fit together: {printable(str(error))}")


def printable(text: str | bytes) -> str:
    """Text from a file, with nothing in it that could steer a terminal."""
    text = text if isinstance(text, str) else text.decode(errors="backslashreplace")
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
