"""Adding functions of symbolic arrays to a loaded model, so that they are traced into its plans."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ggml_py import disk_cache
from ggml_py.onnx.graph import Body, Model, OnnxNode, Port
from ggml_py.onnx.value_types import ValueType

_FIRST_VALUE = 1 << 39  # above the model's own, and alike in every process


class Addition(NamedTuple):
    function: Callable[..., Any]  # of this package, whose source is part of a saved plan's key
    inputs: Sequence[str | int]  # the names of new inputs, or the numbers of the model's values
    outputs: Sequence[str]


def extended(model: Model, inputs: Mapping[str, ValueType], additions: Sequence[Addition]) -> Model:
    """A new input that is not fed is None."""
    numbers = itertools.count(_FIRST_VALUE)
    new_inputs = {name: Port(next(numbers), kind) for name, kind in inputs.items()}
    new_outputs = {name: Port(next(numbers), None) for each in additions for name in each.outputs}
    absent: dict[int, Any] = dict.fromkeys(port.value for port in new_inputs.values())

    @functools.cache
    def body() -> Body:
        own = model.body()
        nodes = [
            OnnxNode(
                function.__name__,
                function,
                [new_inputs[each].value if isinstance(each, str) else each for each in reads],
                [new_outputs[each].value for each in writes],
                number=number,
            )
            for number, (function, reads, writes) in enumerate(additions, len(own.numbered))
        ]
        return Body([*own.nodes, *nodes], own.constants | absent, [*own.numbered, *nodes])

    described = repr((inputs, [(each.function.__qualname__, *each[1:]) for each in additions]))
    return dataclasses.replace(
        model,
        inputs=model.inputs | new_inputs,
        outputs=[*model.outputs, *new_outputs.items()],
        defaults=model.defaults.union(absent),
        body=body,
        digest=model.digest and disk_cache.digest(model.digest + described.encode()),
    )
