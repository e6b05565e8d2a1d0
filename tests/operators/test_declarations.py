"""Each operator's signature, against ONNX's schema at every opset."""

import numpy as np
import onnx
import pytest

from ggml_py.onnx import operators  # noqa: F401
from ggml_py.onnx.dtypes import type_number
from ggml_py.onnx.registry import OLDEST_OPSET, find_operator

SCHEMAS = {
    (schema.domain, schema.name, max(schema.since_version, 1 if schema.domain else OLDEST_OPSET)): schema
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version)
    if schema.name != "Constant"
}


def plain(value):
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    if isinstance(value, np.dtype):
        return type_number(np.dtype(value))
    return value.decode() if isinstance(value, bytes) else np.float32(value) if isinstance(value, float) else value


@pytest.mark.parametrize("key", SCHEMAS, ids=lambda key: f"{key[1]}-{key[2]}")
def test_signature_covers_the_schema(key):
    schema, operator = SCHEMAS[key], find_operator(*key)
    if operator is None:
        assert schema.has_function or schema.has_context_dependent_function
        return
    parameters = operator.signature.parameters
    inputs = [each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY]
    assert len(inputs) >= len(schema.inputs) or inputs[-1].kind is inputs[-1].VAR_POSITIONAL
    for name, attribute in schema.attributes.items():
        ours = parameters[name].default
        if attribute.default_value.type and ours not in (None, ()):  # those two stand for "work it out"
            assert plain(ours) == plain(onnx.helper.get_attribute_value(attribute.default_value)), name
