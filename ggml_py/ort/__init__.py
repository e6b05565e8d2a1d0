"""ONNX Runtime's Python interface, on ggml_py. See docs/onnxruntime.md."""

from typing import Any

from ggml_py.onnx.graph import ModelMetadata
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.session import NodeArg
from ggml_py.ort import capi
from ggml_py.ort.binding import IOBinding
from ggml_py.ort.logs import (
    disable_telemetry_events,
    enable_telemetry_events,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ggml_py.ort.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ggml_py.ort.providers import get_all_providers, get_available_providers, get_device, preload_dlls
from ggml_py.ort.session import InferenceSession, set_seed
from ggml_py.ort.swap import install, lacking
from ggml_py.ort.tuning import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
    create_and_register_allocator_v2,
    set_global_thread_pool_sizes,
)

__version__ = "1.32.0"
"""The release of ONNX Runtime that this follows. Clients compare it."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"ggml_py, standing in for ONNX Runtime {__version__}"


def __getattr__(name: str) -> Any:
    raise AttributeError(lacking(f"onnxruntime.{name}"))
