"""ggml from Python, and any ONNX model on any GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ggml_py.busy import busy as _busy
from ggml_py.core.backend import Backend
from ggml_py.core.context import Context, Tensor
from ggml_py.core.device import Device, default_threads, devices, find_device
from ggml_py.core.enums import (
    GluOp,
    Hint,
    Op,
    Pool,
    Prec,
    RopeMode,
    ScaleFlag,
    ScaleMode,
    SortOrder,
    TriType,
    Type,
    UnaryOp,
)
from ggml_py.core.gguf import GGUF, write_gguf
from ggml_py.core.graph import Graph
from ggml_py.core.optimizers import SGD, AdamW
from ggml_py.core.quantize import Quantized, quantize
from ggml_py.core.scheduler import GraphAllocator, Scheduler
from ggml_py.errors import (
    DeviceError,
    Error,
    FileNotFound,
    InternalError,
    InvalidArgument,
    InvalidModel,
    InvalidState,
    InvalidType,
    OutOfMemory,
    OutOfRange,
    Unsupported,
    WriteError,
)

if TYPE_CHECKING:
    from ggml_py import array
    from ggml_py.array.tracing import jit
    from ggml_py.generation import LanguageModel
    from ggml_py.onnx import InferenceSession, IOBinding, OrtValue, RunOptions
    from ggml_py.onnx.loading import convert

__all__ = [
    "GGUF",
    "SGD",
    "AdamW",
    "Backend",
    "Context",
    "Device",
    "DeviceError",
    "Error",
    "FileNotFound",
    "GluOp",
    "Graph",
    "GraphAllocator",
    "Hint",
    "IOBinding",
    "InferenceSession",
    "InternalError",
    "InvalidArgument",
    "InvalidModel",
    "InvalidState",
    "InvalidType",
    "LanguageModel",
    "Op",
    "OrtValue",
    "OutOfMemory",
    "OutOfRange",
    "Pool",
    "Prec",
    "Quantized",
    "RopeMode",
    "RunOptions",
    "ScaleFlag",
    "ScaleMode",
    "Scheduler",
    "SortOrder",
    "Tensor",
    "TriType",
    "Type",
    "UnaryOp",
    "Unsupported",
    "WriteError",
    "array",
    "convert",
    "default_threads",
    "devices",
    "find_device",
    "jit",
    "quantize",
    "write_gguf",
]

# The upper layers load on first use, so that those who script ggml do not wait for onnx.
_LAZY_NAMES = dict.fromkeys(("IOBinding", "InferenceSession", "OrtValue", "RunOptions"), "onnx") | {
    "LanguageModel": "generation",
    "convert": "onnx.loading",
    "jit": "array.tracing",
}
_LAZY_PACKAGES = ("array",)


def __getattr__(name: str) -> Any:
    with _busy():  # a child forked during an import would wait for it without end
        if name in _LAZY_PACKAGES:
            return import_module(f"{__name__}.{name}")
        if name in _LAZY_NAMES:
            return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
