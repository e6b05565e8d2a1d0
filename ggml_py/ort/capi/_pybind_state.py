from ggml_py.ort.capi.onnxruntime_pybind11_state import *  # noqa: F403
