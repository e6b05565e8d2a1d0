"""What `import onnxruntime` finds after `ggml_py.ort.install()`, in that process and in those that it starts."""

from ggml_py.ort.swap import take_over

take_over()
