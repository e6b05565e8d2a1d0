"""ONNX models: loading, the operators, and the session."""

from ggml_py.onnx.binding import IOBinding
from ggml_py.onnx.options import RunOptions
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "RunOptions"]
