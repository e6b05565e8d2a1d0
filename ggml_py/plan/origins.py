"""Saying where an error arose."""

from ggml_py.errors import Error, OutOfMemory


def located(error: Error | MemoryError, origin: str) -> Error:
    """The error, with the node's origin before its message."""
    kind = type(error) if isinstance(error, Error) else OutOfMemory
    return kind(f"{origin}: {error}" if origin else str(error))
