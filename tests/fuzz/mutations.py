"""Ways to damage a file or a feed. Each takes a `random.Random` first."""

import contextlib
import inspect
import math
import struct

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

import ggml_py.onnx.operators  # noqa: F401  (registers them)
from ggml_py.onnx.registry import NEWEST_OPSETS, OPERATORS

INTEGERS = [
    *range(-3, 9), 16, 31, 32, 33, 64, 100, 255, -100,
    2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**40, -(2**40), 2**61, 2**62, 2**63 - 1, -(2**63),
]  # fmt: skip
FLOATS = [0.0, -0.0, 0.5, -1.0, 3.0, 1e-30, 1e-45, 1e12, -1e12, 3e38, math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", "../x", "/", "a\0b", "\x1b[2J\n", "模型", "{0}%s\\", "(", "...->", "x" * 5000]
DTYPES = ["float32", "float16", "float64", "bfloat16", "int8", "uint8", "int32", "int64", "uint64", "bool", "complex64"]
DTYPES += ["int4", "float8_e4m3fn", "object"]


def damaged_bytes(random, content):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 2, 4])):
        # What describes the weights lies before and after them.
        at = random.choice([random.randrange(len(content)), random.randrange(900), -random.randrange(300)])
        at, length = at % len(content), random.choice([1, 2, 4, 8, 40])
        match random.randrange(12):
            case 0:
                del content[at + 1 :]
            case 1:
                del content[at + 1 : at + 1 + length]
            case 2:
                content[at:at] = content[random.randrange(len(content)) :][:length]
            case 3 | 4:
                content[at] = random.randrange(256)
            case 5:
                content[at : at + 8] = struct.pack("<q", random.choice(INTEGERS))
            case _:
                content[at] ^= 1 << random.randrange(8)
    return bytes(content)


def damaged_gguf_number(random, content):
    """A count, length, type, size or offset in a header is a small number followed by zeros."""
    places = [at for at in range(4, min(len(content), 400)) if content[at] and content[at + 2 : at + 4] == b"\0\0"]
    at, width = random.choice(places), random.choice([4, 8])
    return content[:at] + struct.pack("<q", random.choice(INTEGERS))[:width] + content[at + width :]


def damaged_model(random, content):
    model = onnx.ModelProto.FromString(content)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        messages = list(_messages(model))
        kind, mutate = random.choice(_MUTATIONS)
        if fitting := [each for each in messages if isinstance(each, kind)]:
            # protobuf refuses what a field cannot hold, and onnx a tensor that is damaged already.
            with contextlib.suppress(Exception):
                mutate(random, random.choice(fitting), messages)
    return model.SerializeToString()


def damaged_array(random, array):
    array = np.array(array)
    with np.errstate(all="ignore"):
        match random.randrange(8):
            case 0 if not array.dtype.hasobject:
                dtype = np.dtype(random.choice(DTYPES))
                numbers = array.real.astype(float)
                return (numbers.astype(str) if dtype.hasobject else numbers).astype(dtype)
            case 1 | 2 if array.size:
                shape, at = list(array.shape), random.randint(0, array.ndim)
                shape[at : at + random.choice([0, 1, 1, 1])] = random.choice([[], [0], [1], [2], [3], [7]])
                return np.resize(array, shape)
        edges = TEXTS if array.dtype.hasobject else FLOATS if "float" in array.dtype.name else INTEGERS
        if array.size:
            where = random.choice([slice(None), random.randrange(array.size), random.randrange(array.size)])
            array.flat[where] = np.array(random.choice(edges)).astype(array.dtype)[()]
    return array


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for each in [value] if isinstance(value, Message) else value:
                yield from _messages(each)


def _any_field(random, message, messages, spared=()):
    field, value = random.choice([each for each in message.ListFields() if each[0].name not in spared])
    edges = {float: FLOATS, int: INTEGERS, str: TEXTS, bytes: [text.encode() for text in TEXTS]}
    if isinstance(value, Message) or random.random() < 0.1:
        message.ClearField(field.name)
    elif type(value) in edges:
        setattr(message, field.name, random.choice(edges[type(value)]))
    elif type(value[at := random.randrange(len(value))]) in edges and random.random() < 0.7:
        value[at] = random.choice(edges[type(value[at])])
    elif random.random() < 0.5:
        value.append(value[at])
    else:
        del value[at]


def _attribute_value(random, attribute, messages):
    _any_field(random, attribute, messages, spared=("name", "type"))


def _elements(random, tensor, messages):
    tensor.CopyFrom(numpy_helper.from_array(damaged_array(random, numpy_helper.to_array(tensor)), tensor.name))


def _wiring(random, node, messages):
    names = [name for each in messages if isinstance(each, onnx.NodeProto) for name in (*each.input, *each.output)]
    side = random.choice([node.input, node.input, node.input, node.output])
    at = random.randint(0, len(side))
    side[at : at + 1] = [random.choice([*names, ""])]


def _operator(random, node, messages):
    """Another one, which takes such inputs and has all the attributes that it needs."""
    given = {each.name for each in node.attribute}
    for node.domain, node.op_type in random.sample(sorted(OPERATORS), 20):
        signature, known = OPERATORS[node.domain, node.op_type][-1].signature, attributes_of(node)
        with contextlib.suppress(TypeError):
            signature.bind(*node.input, **{name: None for name in known if name in given or name == "site"})
            break
    kept = [each for each in node.attribute if each.name in known]
    del node.attribute[:]
    node.attribute.extend(kept)
    messages[0].opset_import.add(domain=node.domain, version=NEWEST_OPSETS.get(node.domain, 1))


def _attribute(random, node, messages):
    """One that the operator takes, mostly of the type that it takes."""
    name, annotation = random.choice([each for each in attributes_of(node).items() if each[0] != "site"])
    value = random.choice(FLOATS if "float" in annotation else TEXTS if "str" in annotation else INTEGERS)
    if "Literal" in annotation and (words := annotation.split("'")[1::2]):
        value = random.choice(words)
    if "Sequence" in annotation or random.random() < 0.03:
        value = [value] * random.choice([1, 2, 2, 3, 4])
    node.attribute.append(helper.make_attribute(name, value))


def attributes_of(node):
    parameters = OPERATORS[node.domain, node.op_type][-1].signature.parameters.values()
    return {each.name: str(each.annotation) for each in parameters if each.kind is inspect.Parameter.KEYWORD_ONLY}


def _opset(random, opset, messages):
    opset.version = random.randint(1, 29)


def _feed_types(random, graph, messages):
    """With nothing declared, a feed of any type and rank reaches the operator."""
    for info in graph.input:
        info.ClearField("type")


_MUTATIONS = [
    *[(Message, _any_field)] * 3,
    *[(onnx.AttributeProto, _attribute_value)] * 4,
    (onnx.TensorProto, _any_field),
    *[(onnx.TensorProto, _elements)] * 8,
    *[(onnx.NodeProto, _wiring)] * 2,
    *[(onnx.NodeProto, _operator)] * 3,
    *[(onnx.NodeProto, _attribute)] * 5,
    (onnx.OperatorSetIdProto, _opset),
    *[(onnx.GraphProto, _feed_types)] * 3,
]
