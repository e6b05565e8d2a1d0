"""ONNX's standard back-end interface, so that its test runner and scoreboard can drive ggml_py.

onnx.backend.test.BackendTest(ggml_py.onnx.backend)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ggml_py.core.device import find_device
from ggml_py.errors import DeviceError, InvalidArgument, Unsupported
from ggml_py.onnx.loading import load
from ggml_py.onnx.session import InferenceSession


class PreparedModel(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._input_names = [each.name for each in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs by name, or in the model's order; outputs by either."""
        if not isinstance(inputs, Mapping):
            inputs = inputs if isinstance(inputs, (list, tuple)) else [inputs]
            if len(inputs) != len(self._input_names):
                raise InvalidArgument(f"{len(inputs)} inputs are given, and the model takes {self._input_names}")
            inputs = dict(zip(self._input_names, inputs))
        return self._outputs(*self.session.run(None, inputs))


class GgmlBackend(Backend):
    """Devices are "CPU", "GPU" and "GPU:1". ONNX's only name for a GPU, "CUDA", means the Vulkan one too."""

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **settings: Any) -> PreparedModel:
        return PreparedModel(InferenceSession(model, device=_our_name(device), **settings))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **settings: Any,
    ) -> tuple[Any, ...]:
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        ins, outs = ([onnx.ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", ins, outs))
        model.opset_import[0].version = settings.pop("opset_version", model.opset_import[0].version)
        return cls.prepare(model, device, **settings).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            find_device(_our_name(device))
        except (DeviceError, InvalidArgument):
            return False
        return True

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **_: Any) -> bool:
        try:
            load(model)
        except Unsupported:
            return False
        return cls.supports_device(device)


def _our_name(device: str) -> str:
    return device.lower().replace("cuda", "gpu")


prepare = GgmlBackend.prepare
run_model = GgmlBackend.run_model
run_node = GgmlBackend.run_node
supports_device = GgmlBackend.supports_device
is_compatible = GgmlBackend.is_compatible
