"""ONNX's protobuf classes. They come from the onnx package's generated file, without the wait for the rest of it."""

import importlib.util
import runpy
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

_PACKAGE = Path(importlib.util.find_spec("onnx").origin).parent  # type: ignore[arg-type, union-attr]

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = SimpleNamespace(**runpy.run_path(str(_PACKAGE / "onnx_ml_pb2.py")))

ONNX_VERSION = [
    str(_PACKAGE),
    (_PACKAGE / "__init__.py").stat().st_mtime_ns,
]  # what tells one installation from another

__all__ = ["ONNX_VERSION", "messages_in", "pb"]


def messages_in(message: Any, kind: type) -> Iterator[Any]:
    """All of that kind, however deep."""
    if isinstance(message, kind):
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from messages_in(each, kind)


def integer_attribute(node: pb.NodeProto, name: str, default: int = 0) -> int:
    return next((each.i for each in node.attribute if each.name == name), default)
