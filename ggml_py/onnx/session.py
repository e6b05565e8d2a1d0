"""`InferenceSession`."""

from typing import Any

from ggml_py.onnx.interpreter import Routine
from ggml_py.onnx.load import load
from ggml_py.plan.runtime import Runtime


class InferenceSession:
    def __init__(self, source: Any, **settings: Any) -> None:
        model, graph, constants = load(source)
        self._inputs = dict(zip((i.name for i in model.graph.input), graph.inputs))
        axis_names = {
            value: [None if d.dim_value > 0 else d.dim_param or object() for d in i.type.tensor_type.shape.dim]
            for i, value in zip(model.graph.input, graph.inputs) if i.type.tensor_type.HasField("shape")}
        self._runtime = Runtime(**settings)
        self._routine = Routine(self._runtime, constants, graph.nodes, graph.outputs, set(graph.outputs), axis_names)

    def run(self, output_names: Any, feeds: dict[str, Any]) -> list[Any]:
        return self._routine.run({self._inputs[name]: value for name, value in feeds.items()})
