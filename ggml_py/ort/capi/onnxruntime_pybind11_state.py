from ggml_py.onnx.graph import ModelMetadata
from ggml_py.onnx.session import NodeArg
from ggml_py.ort.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from ggml_py.ort.options import GraphOptimizationLevel, RunOptions, SessionOptions
from ggml_py.ort.providers import get_available_providers

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "GraphOptimizationLevel",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "ModelMetadata",
    "NoModel",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "get_available_providers",
]
