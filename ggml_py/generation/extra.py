"""The libraries of the `chat` extra. A model that works on token ids needs none of them."""

from importlib import import_module
from typing import Any

from ggml_py.errors import Unsupported


def from_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise Unsupported(f'{purpose} needs {error.name}: pip install "ggml-runtime[chat]"') from error
