"""ONNX models: loading, the operators, and the session."""

from ggml_py.onnx.session import InferenceSession

__all__ = ["InferenceSession"]
