"""The model that turns tokens into `inputs_embeds`, for a decoder that takes those."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.errors import InvalidModel
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.session import InferenceSession


class Embedder:
    def __init__(self, path: Path, wanted: Collection[str], **settings: Any) -> None:
        self.session, self._wanted = InferenceSession(path, **settings), list(wanted)
        inputs, outputs = self.session.get_inputs(), [each.name for each in self.session.get_outputs()]
        if "input_ids" not in [each.name for each in inputs] or not set(wanted) <= set(outputs):
            raise InvalidModel(f"{str(path)!r} does not turn input_ids into {' and '.join(wanted)}")
        # There are no features of images or sound.
        self._others = {each.name: np.zeros([n if isinstance(n, int) else 0 for n in each.shape]) for each in inputs}

    def __call__(self, tokens: np.ndarray) -> dict[str, OrtValue]:
        binding = self.session.io_binding()
        for name, feed in (self._others | {"input_ids": tokens}).items():
            binding.bind_cpu_input(name, feed)
        for name in self._wanted:
            binding.bind_output(name, "gpu")
        self.session.run_with_iobinding(binding)
        return dict(zip(self._wanted, binding.get_outputs()))
