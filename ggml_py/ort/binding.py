"""Our binding, with ONNX Runtime's rules for what shares memory."""

import weakref
from typing import Any

import numpy as np

from ggml_py.onnx import binding
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.session import InferenceSession
from ggml_py.onnx.values import is_tensor


class IOBinding(binding.IOBinding):
    """A value from `get_outputs` receives each later result of its shape and type, until the output is bound anew."""

    def __init__(self, session: InferenceSession) -> None:
        super().__init__(session)
        self._handed_out: weakref.WeakSet[OrtValue] = weakref.WeakSet()

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """A strided array is copied now, so later changes to it are not seen."""
        is_array = isinstance(arr_on_cpu, np.ndarray)
        super().bind_cpu_input(name, np.asarray(arr_on_cpu, order="C") if is_array else arr_on_cpu)

    def get_outputs(self) -> list[OrtValue]:
        outputs = super().get_outputs()
        self._handed_out.update(outputs)
        return outputs

    def _value_for(self, name: str, result: Any, device_type: str) -> OrtValue:
        kept = self._allocated.get(name)
        # Nobody would see a copy into a value that was never handed out.
        if kept is None or kept not in self._handed_out or _form(kept.content) != _form(result):
            return super()._value_for(name, result, device_type)
        if is_tensor(result) and not result.dtype.hasobject:  # there, `numpy()` gives a copy of strings
            kept.assign(result, f"output {name!r}")
        else:
            kept.content = result
        return kept


def _form(value: Any) -> Any:
    if isinstance(value, list):
        return [_form(part) for part in value]
    return (value.shape, value.dtype) if is_tensor(value) else type(value)
