"""Options of one run, and reading those of ONNX Runtime's sessions."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any


@dataclass
class RunOptions:
    terminate: bool = False
    """Set this from another thread to make the run raise before its next loop iteration or segment."""


def config_entry(sess_options: Any, key: str) -> str:
    """From our `SessionOptions` or ONNX Runtime's. Empty if there is none."""
    if hasattr(sess_options, "get_session_config_entry"):
        with suppress(RuntimeError):
            return str(sess_options.get_session_config_entry(key))
    return ""
