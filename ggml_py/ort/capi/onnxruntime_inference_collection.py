from ggml_py.onnx import OrtValue
from ggml_py.ort.binding import IOBinding
from ggml_py.ort.session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
