"""Calling a node's operator, on symbolic arrays or on values."""

from typing import Any

import numpy as np

from ggml_py.errors import InvalidModel, InvalidType
from ggml_py.onnx.dtypes import type_name
from ggml_py.onnx.graph import OnnxNode
from ggml_py.onnx.site import Site
from ggml_py.onnx.values import FORMS, Values, to_numpy


def call(site: Site, inputs: list[Any]) -> Any:
    node = site.node
    _check_inputs(node, inputs)
    if node.wants_site:
        return node.function(*inputs, **node.attributes, site=site)
    return node.function(*(map(to_numpy, inputs) if node.eager else inputs), **node.attributes)


def _check_inputs(node: OnnxNode, inputs: list[Any]) -> None:
    for position, value in enumerate(inputs if node.accepts else ()):
        form, (allowed, refused_kinds) = FORMS[type(value)], node.accepts[min(position, len(node.accepts) - 1)]
        if form not in allowed:
            raise InvalidType(f"its input {position} is {form} where it needs {' or '.join(sorted(allowed))}")
        if form == "a tensor" and value.dtype.kind in refused_kinds:
            raise InvalidType(f"its input {position} cannot be of type {type_name(value.dtype)}")


def store(values: Values, node: OnnxNode, result: Any) -> None:
    """An operator returns a tuple for several outputs, and may return more than the node takes."""
    results = result if isinstance(result, tuple) else (result,)
    if any(value is not None for value in node.outputs[len(results) :]):
        raise InvalidModel(f"it has {len(node.outputs)} outputs, and the operator gives {len(results)}")
    for value, content in zip(node.outputs, results):
        if value is not None:
            values[value] = np.asarray(content) if isinstance(content, np.generic) else content
