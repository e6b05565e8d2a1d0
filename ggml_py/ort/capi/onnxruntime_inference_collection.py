from ggml_py.onnx import IOBinding, OrtValue
from ggml_py.ort.session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
