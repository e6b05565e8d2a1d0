"""Steps of a language model through IO binding, in ggml_py or in ONNX Runtime."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


class Decoder:
    """`settings` are those of our session. With `reference`, it is ONNX Runtime's CPU provider, which takes threads."""

    def __init__(self, path: Path, reference: bool = False, **settings: Any) -> None:
        if reference:
            os.environ["ORT_DISABLE_TELEMETRY"] = "1"
            import onnxruntime as ort

            options = ort.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 3, settings.get("threads") or 0
            self.session: Any = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
            self._to_value, self._place = ort.OrtValue.ortvalue_from_numpy, "cpu"
        else:
            import ggml_py as gg

            self.session = gg.InferenceSession(path, **settings)
            self._to_value, self._place = gg.OrtValue.ortvalue_from_numpy, "gpu"
        inputs = self.session.get_inputs()
        pasts = [each for each in inputs if each.name.startswith("past")]
        self._names = [(each.name, re.sub("^past(_key_values)?", "present", each.name)) for each in pasts]
        self._logits = self.session.get_outputs()[0].name
        self._takes_positions = any(each.name == "position_ids" for each in inputs)
        _, self._heads, _, self._head = pasts[0].shape
        self._dtype = np.float16 if "float16" in pasts[0].type else np.float32

    def start(self, lengths: Sequence[int] = (0,), room: int = 0) -> None:
        """Begin with so many made-up tokens in each row's cache.

        With `room`, past and present share one buffer of that length, as in onnxruntime-genai. Without, the cache
        grows, and each step binds it anew.
        """
        self._lengths, self._is_shared = np.array(lengths), room > 0
        content = np.zeros((len(lengths), self._heads, room or max(lengths), self._head), self._dtype)
        for row, length in zip(content, lengths):
            row[:, :length] = np.random.default_rng(length).standard_normal(row[:, :length].shape, np.float32)
        self._cache = [self._to_value(content.copy(), self._place, 0) for _ in self._names]
        self._binding = self.session.io_binding()
        self._binding.bind_output(self._logits)
        if self._is_shared:
            for (past, present), value in zip(self._names, self._cache):
                self._binding.bind_ortvalue_input(past, value)
                self._binding.bind_ortvalue_output(present, value)

    def step(self, tokens: np.ndarray) -> np.ndarray:
        """The logits for [rows, steps] tokens, on the host."""
        binding = self._binding
        if self._takes_positions:
            binding.bind_cpu_input("position_ids", self._lengths[:, None] + np.arange(tokens.shape[1]))
        self._lengths += tokens.shape[1]
        binding.bind_cpu_input("input_ids", tokens)
        binding.bind_cpu_input("attention_mask", self._mask())
        binding.bind_output(self._logits)  # or ONNX Runtime would expect the last step's shape
        if not self._is_shared:
            for (past, present), value in zip(self._names, self._cache):
                binding.bind_ortvalue_input(past, value)
                binding.bind_output(present, self._place)
        self.session.run_with_iobinding(binding)
        logits, *self._cache = binding.get_outputs()
        # ONNX Runtime frees them on the next step.
        return logits.numpy() if self._place == "gpu" else logits.numpy().copy()

    def _mask(self) -> np.ndarray:
        lengths = self._lengths.tolist()
        mask = np.zeros((len(lengths), max(lengths)), np.int64)
        for row, length in enumerate(lengths):
            mask[row, :length] = 1
        return mask


def some_tokens(rows: int, steps: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, 512, (rows, steps))


def room_for(length: int) -> int:
    return length + -length % 256
