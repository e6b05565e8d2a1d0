"""ONNX's protobuf classes. They come from the onnx package's generated file, without the wait for the rest of it."""

import importlib.util
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = SimpleNamespace(
        **runpy.run_path(str(Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")))
    )

__all__ = ["pb"]
