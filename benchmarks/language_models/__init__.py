"""Llama-shaped models, timed beside llama.cpp and ONNX Runtime on the same weights."""
