"""Generates the regular parts of the binding from ggml's patched headers. Run `python -m codegen`."""
