"""Give each operator every wrong type, rank, size, value and attribute in turn. None may be an `InternalError`.

The fuzzer draws its damage, and so seldom hits one input of one operator. This leaves none out.
"""

import argparse
import random
import re
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from mutations import DTYPES, attributes_of
from onnx import helper, numpy_helper
from trial import gives_result

import ggml_py as gg
from ggml_py.onnx.loading.functions import opsets_of
from ggml_py.onnx.registry import OPERATORS, find_operator

sys.path.append(str(Path(__file__).parents[1] / "operators"))

LARGEST_INPUT = 4096  # elements
NUMBERS = -(2**63), -100, -1, 0, 1, 2, 3, 2**62, 2**63 - 1, 7
FORMS = "constant", "fixed", "symbolic"  # of the inputs: initializers, or feeds with such sizes
HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]>'
# The operators that neither ONNX's cases nor our drawn ones have by themselves, and their inputs.
UNDRAWN = [
    "com.microsoft.QLinearSigmoid(q, scale, zero, scale, zero)",
    "com.microsoft.QLinearConcat<axis = 0>(scale, zero, q, scale, zero, q, scale, zero)",
    "com.microsoft.QLinearReduceMean<axes = [1], keepdims = 1>(q, scale, zero, scale, zero)",
    "ai.onnx.ml.DictVectorizer<int64_vocabulary = [1, 2]>(texts)",
    "ai.onnx.ml.CastMap(texts)",
    *(f"Random{law}<shape = [2, 3]>()" for law in ("Uniform", "Normal")),
    *(f"{name}(x)" for name in ("RandomUniformLike", "RandomNormalLike", "Multinomial", "Optional")),
    "SequenceEmpty()",
    "SequenceConstruct(x, x)",
    "SequenceLength(list)",
    "SequenceAt(list, at)",
    "SequenceErase(list, at)",
    "ConcatFromSequence<axis = 0>(list)",
]
INPUTS = {
    "x": ("float[2, 3]", np.ones((2, 3), np.float32)),
    "q": ("uint8[2, 3]", np.ones((2, 3), np.uint8)),
    "scale": ("float", np.float32(0.5)),
    "zero": ("uint8", np.uint8(1)),
    "at": ("int64", np.int64(1)),
    "list": ("seq(float[2])", [np.ones(2, np.float32)] * 2),
    "texts": ("map(int64, string)", {1: "2.5"}),
}


def _parsed(call):
    names = dict.fromkeys(re.findall(r"\w+", call[call.index("(") :]))
    ports = ", ".join(f"{INPUTS[name][0]} {name}" for name in names)
    model = onnx.parser.parse_model(f"{HEADER} g ({ports}) => (float y) {{ y = {call} }}")
    return model, {name: INPUTS[name][1] for name in names}


def single_nodes():
    """Valid models of one node and their feeds, by the operator's name and the version that runs them."""
    from drawn_models import drawn_models
    from onnx.backend.test.case.node import collect_testcases

    found = defaultdict(list)
    cases = [(case.model, case.data_sets[0][0]) for case in collect_testcases()]
    fed = [(model, dict(zip((each.name for each in model.graph.input), inputs))) for model, inputs in cases]
    for model, feeds in [*fed, *drawn_models(12), *map(_parsed, UNDRAWN)]:
        feeds = feeds | {each.name: each for each in model.graph.initializer}
        feeds = {name: numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for name, x in feeds.items()}
        node, *others = model.graph.node
        operator = find_operator(node.domain, node.op_type, opsets_of(model).get(node.domain, 1))
        if operator and not others and all(getattr(x, "size", 0) <= LARGEST_INPUT for x in feeds.values()):
            found[operator.name, operator.since].append((model, feeds))
    return found


def _with_feeds(model, feeds, form):
    """The model is made to take these tensors, whatever their types and ranks."""
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    graph, tensors = changed.graph, _tensors(feeds)
    kept = [each for each in graph.input if each.name not in tensors]
    del graph.initializer[:], graph.input[:]
    graph.input.extend(kept)
    for name, x in tensors.items():
        if form == "constant":
            graph.initializer.append(numpy_helper.from_array(x, name))
        else:
            shape = x.shape if form == "fixed" else [None] * x.ndim
            graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    return changed, {name: x for name, x in feeds.items() if form != "constant" or name not in tensors}


def _tensors(feeds):
    return {name: np.asarray(x) for name, x in feeds.items() if isinstance(x, np.ndarray | np.generic)}


def _retyped(x, dtype):
    numbers = np.ones(x.shape) if x.dtype.hasobject else x.real.astype(float)
    return np.asarray(numbers.astype(str) if dtype == "object" else numbers).astype(dtype)


def _wrong_tensors(x):
    yield from (_retyped(x, dtype) for dtype in DTYPES)
    shapes = {(), (0,), (2,), (x.size,), x.shape[1:], x.shape[:-1], x.shape[:2], (1, *x.shape), (*x.shape, 2)}
    for axis, size in enumerate(x.shape):
        shapes |= {(*x.shape[:axis], other, *x.shape[axis + 1 :]) for other in (0, 1, size + 1)}
    yield from (np.resize(x if x.size else _retyped(np.ones(1), x.dtype.name), shape) for shape in sorted(shapes))
    if x.dtype.hasobject:
        yield from (np.full(x.shape, text, object) for text in ("", "\0", "²", b"\xff"))
    else:
        edges = (-1, 0, 1e30, np.inf, np.nan) if "float" in x.dtype.name else NUMBERS
        yield from (np.full(x.shape, edge).astype(x.dtype) for edge in edges)


def _wrong_feeds(feeds):
    tensors = _tensors(feeds)
    for name, x in tensors.items():
        yield from (feeds | {name: wrong} for wrong in _wrong_tensors(x))
    for group in {tuple(name for name in tensors if tensors[name].dtype == x.dtype) for x in tensors.values()}:
        if len(group) > 1:  # or a check that they agree would hide what lies behind it
            yield from (feeds | {name: _retyped(tensors[name], dtype) for name in group} for dtype in DTYPES)
            yield from (feeds | {name: np.resize(tensors[name], shape) for name in group} for shape in ((), 0, 1))


def _wrong_attributes(annotation, given):
    if "Graph" in annotation:
        return []
    if "ndarray" in annotation:
        tensor = np.ones(2, np.float32) if given is None else numpy_helper.to_array(given)
        return map(numpy_helper.from_array, _wrong_tensors(tensor))
    values = (
        annotation.split("'")[1::2]
        if "Literal['" in annotation
        else ["", b"\xff", "x"]
        if "str" in annotation
        else NUMBERS
    )
    values = [-1.0, 0.0, 1e30, np.inf, np.nan] if "float" in annotation else values
    values = [0, 1, 3, 7, 8, 9, 14, 17, 22] if "dtype" in annotation else values
    if "Sequence" not in annotation:
        return values
    lists = [[value] * len(given or "ab") for value in values] + [[values[-1]] * count for count in (0, 1, 3, 5)]
    return lists + ([given[:-1], given + given[-1:], given[::-1]] if given else [])


def _wrong_nodes(node):
    def changed():
        return onnx.NodeProto.FromString(node.SerializeToString())

    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    for name, annotation in attributes_of(node).items():
        for value in [None, *_wrong_attributes(annotation, given.get(name))] if name != "site" else ():
            del (wrong := changed()).attribute[:]
            wrong.attribute.extend(each for each in node.attribute if each.name != name)
            if value is not None:
                kind = onnx.AttributeProto.INTS if value == [] else None
                wrong.attribute.append(helper.make_attribute(name, value, attr_type=kind))
            yield wrong
    for at in range(len(node.input) + 2):
        for name in "", "sequence", "no sequence", "map", "nothing", *node.input[:1]:
            (wrong := changed()).input[at : at + 1] = [name]
            yield wrong
        del (wrong := changed()).input[at:]
        yield wrong
    for count in 1, 2:
        (wrong := changed()).output.extend(f"extra {at}" for at in range(count))
        yield wrong


def _wrong_models(model, feeds, form):
    tensor = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    others = {
        "sequence": (helper.make_sequence_type_proto(tensor), [np.ones(2, np.float32)]),
        "no sequence": (helper.make_sequence_type_proto(tensor), []),
        "map": (helper.make_map_type_proto(onnx.TensorProto.INT64, tensor), {1: 1.0}),
        "nothing": (helper.make_optional_type_proto(tensor), None),
    }
    for node in _wrong_nodes(model.graph.node[0]):
        wrong, more = _with_feeds(model, feeds, form)
        wrong.graph.node[0].CopyFrom(node)
        for name in others.keys() & set(node.input):
            wrong.graph.input.add(name=name, type=others[name][0])
            more[name] = others[name][1]
        yield wrong, more
    node = model.graph.node[0]
    for operator in OPERATORS[node.domain, node.op_type]:
        wrong, more = _with_feeds(model, feeds, form)
        wrong.opset_import.add(domain=node.domain, version=max(operator.since, 1 if node.domain else 7))
        yield wrong, more


def trials(model, feeds, form):
    """Models and their feeds."""
    yield from (_with_feeds(model, wrong, form) for wrong in _wrong_feeds(feeds))
    yield from _wrong_models(model, feeds, form)


def fault_of(model, feeds, device="cpu"):
    try:
        gives_result(gg.InferenceSession(model, device=device, threads=1), feeds)
    except Exception as error:
        return error if isinstance(error, gg.InternalError) or not isinstance(error, gg.Error) else None
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default=".*", help="for the names of the operators")
    parser.add_argument("--seed", type=int, default=0, help="chooses each operator's model, and its form")
    parser.add_argument("--device", default="cpu")
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    for (name, _), models in sorted(single_nodes().items()):
        if re.fullmatch(arguments.pattern, name):
            choices = random.Random(f"{name} {arguments.seed}")
            for trial in trials(*choices.choice(models), choices.choice(FORMS)):
                counts["trials"] += 1
                if fault := fault_of(*trial, arguments.device):
                    counts["faults"] += 1
                    traceback.print_exception(fault, limit=-3)
    print(f"{counts['trials']:,} trials, {counts['faults']:,} faults")
    return bool(counts["faults"])


if __name__ == "__main__":
    raise SystemExit(main())
