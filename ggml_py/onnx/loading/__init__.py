"""From an ONNX file to a checked `Model`. Only this package and the `backend` adapter import onnx."""

from ggml_py.onnx.loading.model import convert, load

__all__ = ["convert", "load"]
