"""Generating tokens and text with a language model."""

from ggml_py.generation.model import LanguageModel
from ggml_py.generation.replies import Reply, Stream

__all__ = ["LanguageModel", "Reply", "Stream"]
