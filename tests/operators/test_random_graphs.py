"""Random graphs over symbolic sizes. One session runs each at several shapes, and must agree with ONNX Runtime."""

import math

import numpy as np
import onnx
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from node_trials import I64_MAX, I64_MIN, assert_close, f32, i64, model_of, oracle, session_of
from onnx import helper, numpy_helper

STEPS = []


class Graph:
    """A value's shape holds an integer for each fixed size, and a name for each other. All sizes are at least 1."""

    def __init__(self, draw):
        self.draw, self.nodes, self.constants = draw, [], {}
        self.random = np.random.default_rng(draw(st.integers(0, 2**16)))
        width = self.pick(4, 8, 6)
        self.inputs = {
            "a": ("batch", "time", width),
            "b": ("batch", "other", width),
            "c": ("batch", 2, "time", "other"),
        }
        self.shapes = dict(self.inputs)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def axis(self, x):
        return self.pick(*range(len(self.shapes[x])))

    def value(self, fits=lambda shape: True):
        return self.pick(*(name for name, shape in reversed(self.shapes.items()) if fits(shape)))

    def weights(self, *shape):
        return f32(self.random.normal(size=shape) / math.sqrt(math.prod(shape[1:]) or 1) / 2)

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), i64([axis]))

    def op(self, op, *inputs, shape=None, **attributes):
        """With a `shape`, the result is a value for later steps, and perhaps an output."""
        names = [each if isinstance(each, str) else f"k{len(self.nodes)}_{at}" for at, each in enumerate(inputs)]
        self.constants.update((name, each) for name, each in zip(names, inputs) if not isinstance(each, str))
        self.nodes.append(helper.make_node(op, names, [result := f"v{len(self.nodes)}"], **attributes))
        if shape is not None:
            self.shapes[result] = tuple(shape)
        return result

    def resized(self, x, axis, *sizes):
        """The shape of `x` with other sizes in place of one. None is a size that equals no other."""
        new = [f"size{len(self.nodes)}" if size is None else size for size in sizes]
        return (*self.shapes[x][:axis], *new, *self.shapes[x][axis + 1 :])


def has_rank(*ranks):
    return lambda shape: len(shape) in ranks


def ends_fixed(shape):
    return isinstance(shape[-1], int)


@STEPS.append
def unary(g):
    x = g.value()
    g.op(
        g.pick("Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Sin", "LeakyRelu", "Softplus", "Identity"),
        x,
        shape=g.shapes[x],
    )


@STEPS.append
def binary(g):
    x = g.value()
    y = g.value(
        lambda shape: (
            len(shape) <= len(g.shapes[x])
            and all(size in (1, other) for size, other in zip(shape[::-1], g.shapes[x][::-1]))
        )
    )
    y = g.pick(y, y, g.weights(*(size if isinstance(size, int) else 1 for size in g.shapes[x])))
    g.op(g.pick("Add", "Sub", "Mul", "Max", "Min"), *g.pick((x, y), (y, x)), shape=g.shapes[x])


@STEPS.append
def transpose(g):
    x = g.value()
    order = g.draw(st.permutations(range(len(g.shapes[x]))))
    g.op("Transpose", x, perm=order, shape=[g.shapes[x][axis] for axis in order])


@STEPS.append
def merge_axes(g):
    x = g.value(has_rank(2, 3, 4, 5, 6))
    axis = min(g.axis(x), len(g.shapes[x]) - 2)
    others = [g.size(x, at) for at in range(len(g.shapes[x]))]
    merged = g.pick(i64([-1]), g.op("Mul", *others[axis : axis + 2]))
    shape = g.resized(x, axis, None)
    g.op(
        "Reshape",
        x,
        g.op("Concat", *others[:axis], merged, *others[axis + 2 :], axis=0),
        shape=shape[: axis + 1] + shape[axis + 2 :],
    )


@STEPS.append
def new_axis(g):
    x = g.value(has_rank(1, 2, 3, 4, 5))
    axis, copies = g.axis(x), g.pick(1, 2, 3)
    wanted = [copies] + [1] * (len(g.shapes[x]) - axis)
    g.op("Expand", g.op("Unsqueeze", x, i64([axis])), i64(wanted), shape=g.resized(x, axis, copies, g.shapes[x][axis]))


@STEPS.append
def slice_(g):
    x = g.value()
    axis = g.axis(x)
    start, end, step = g.pick(
        (0, 3, 1), (-2, I64_MAX, 1), (0, I64_MAX, 2), (-1, I64_MIN, -1), (-1, -5, -2), (None, None, None)
    )
    bounds = [g.op("Div", g.size(x, axis), i64([2])), i64([I64_MAX])] if step is None else [i64([start]), i64([end])]
    g.op("Slice", x, *bounds, i64([axis]), i64([step or 1]), shape=g.resized(x, axis, None))


@STEPS.append
def concat(g):
    x = g.value()
    axis = g.axis(x)
    y = g.value(lambda shape: len(shape) == len(g.shapes[x]) and shape[:axis] + shape[axis + 1 :] == g.resized(x, axis))
    g.op("Concat", x, y, axis=axis, shape=g.resized(x, axis, None))


@STEPS.append
def pad(g):
    x = g.value()
    axis = g.axis(x)
    g.op(
        "Pad",
        x,
        i64([g.pick(0, 1), 2]),
        f32(0.5),
        i64([axis]),
        mode=g.pick("constant", "edge"),
        shape=g.resized(x, axis, None),
    )


@STEPS.append
def gather(g):
    x = g.value(has_rank(2, 3, 4, 5))
    axis, indices = g.axis(x), i64(g.pick(-1, [0, -1, 0], [[-1], [0]]))
    g.op("Gather", x, indices, axis=axis, shape=g.resized(x, axis, *indices.shape))


@STEPS.append
def reduce(g):
    x = g.value(has_rank(2, 3, 4, 5, 6))
    axis, keep = g.axis(x), g.pick(0, 1)
    g.op(
        g.pick("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"),
        x,
        i64([axis]),
        keepdims=keep,
        shape=g.resized(x, axis, *[1] * keep),
    )


@STEPS.append
def softmax(g):
    x = g.value()
    g.op(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x), shape=g.shapes[x])


@STEPS.append
def scale_by_size(g):
    x = g.value()
    g.op("Div", x, g.op("Sqrt", g.op("Cast", g.size(x, g.axis(x)), to=1)), shape=g.shapes[x])


@STEPS.append
def dense(g):
    x, width = g.value(ends_fixed), g.pick(1, 4, 6, 40)
    shape = (*g.shapes[x][:-1], width)
    g.op("Add", g.op("MatMul", x, g.weights(width, g.shapes[x][-1]).T, shape=shape), g.weights(width), shape=shape)


@STEPS.append
def written_out_norm(g):
    x, axes = g.value(), i64([g.pick(-1, -1, 0)])
    shape = g.shapes[x]
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes), shape=shape) if g.pick(1, 0) else x
    spread = g.op("ReduceMean", g.op("Pow", centred, f32(2), shape=shape), axes)
    g.op("Div", centred, g.op("Sqrt", g.op("Add", spread, f32(0.25))), shape=shape)


@STEPS.append
def written_out_gelu(g):
    """Some are near misses, which a rewrite must leave alone."""
    x = g.value()
    curve = g.op("Erf", g.op("Div", x, f32(g.pick(math.sqrt(2), math.sqrt(2), 1.4))), shape=g.shapes[x])
    g.op("Mul", g.op("Mul", x, g.op("Add", curve, f32(1))), f32(g.pick(0.5, 0.5, 0.6)), shape=g.shapes[x])


@STEPS.append
def written_out_attention(g):
    q = g.value(lambda shape: len(shape) > 1 and ends_fixed(shape))
    *batch, queries, depth = g.shapes[q]
    k = g.value(lambda shape: len(shape) > 1 and (*shape[:-2], shape[-1]) == (*batch, depth))
    v, rank = g.value(lambda shape: shape[:-1] == g.shapes[k][:-1]), len(batch)
    square = (*batch, queries, g.shapes[k][-2])
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[*range(rank), rank + 1, rank]), shape=square)
    scores = g.op(g.pick("Mul", "Div"), scores, f32(g.pick(0.5, 2)))
    if g.pick(0, 1):
        rows, columns = (g.op("Range", i64(0), g.op("Squeeze", g.size(each, rank)), i64(1)) for each in (q, k))
        visible = g.op("LessOrEqual", columns, g.op("Unsqueeze", rows, i64([1])))
        scores = g.op("Add", scores, g.op("Where", visible, f32(0), f32(g.pick(-np.inf, -3.4e38))))
    g.op("MatMul", g.op("Softmax", scores, shape=square), v, shape=(*batch, queries, g.shapes[v][-1]))


@STEPS.append
def convolution(g):
    x = g.value(lambda shape: len(shape) in (3, 4) and isinstance(shape[1], int))
    batch, channels, *image = g.shapes[x]
    stride, window, groups = g.pick(1, 2), g.pick(1, 3), g.pick(1, channels)
    filters = groups * g.pick(1, 3)
    geometry = {"strides": [stride] * len(image), "pads": [window // 2] * 2 * len(image)}
    image = image if stride == 1 else [f"{size}/2" for size in image]
    if g.pick(1, 1, 0):
        g.op(
            "Conv",
            x,
            g.weights(filters, channels // groups, *[window] * len(image)),
            g.weights(filters),
            group=groups,
            shape=(batch, filters, *image),
            **geometry,
        )
    else:
        g.op(
            g.pick("MaxPool", "AveragePool"),
            x,
            kernel_shape=[window] * len(image),
            shape=(batch, channels, *image),
            **geometry,
        )


@STEPS.append
def resize(g):
    x, scale = g.value(has_rank(4)), g.pick(2, 1.5)
    *leading, height, width = g.shapes[x]
    g.op(
        "Resize",
        x,
        "",
        f32([1, 1, scale, 2]),
        mode=g.pick("nearest", "linear"),
        shape=(*leading, f"{height}*{scale}", f"{width}*2"),
    )


@STEPS.append
def branch_on_size(g):
    x = g.value()
    branches = {
        name: helper.make_graph(
            [helper.make_node(op, [x], [result := f"{op}{len(g.nodes)}"])], name, [], [onnx.ValueInfoProto(name=result)]
        )
        for name, op in (("then_branch", "Neg"), ("else_branch", "Tanh"))
    }
    g.op("If", g.op("Greater", g.size(x, g.axis(x)), i64([3])), shape=g.shapes[x], **branches)


@STEPS.append
def size_from_values(g):
    """The places where the first input's first column is largest, or nearly."""
    column = g.op("Gather", g.op("Gather", "a", i64(0)), i64(0), axis=1)
    large = g.op("Greater", column, g.op("Sub", g.op("ReduceMax", column), f32(1)))
    x = g.value(lambda shape: "time" in shape)
    axis = g.shapes[x].index("time")
    g.op("Gather", x, g.op("Squeeze", g.op("NonZero", large), i64([0])), axis=axis, shape=g.resized(x, axis, None))


@st.composite
def graphs(draw):
    g = Graph(draw)
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=4, max_size=12)):
        step(g)
    read = {name for node in g.nodes for name in node.input}
    outputs = [name for name in g.shapes if name not in g.inputs and (name not in read or g.pick(0, 0, 0, 1))]
    model = model_of(g.nodes, {}, outputs, {}, 18)
    model.graph.input.extend(helper.make_tensor_value_info(name, 1, shape) for name, shape in g.inputs.items())
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in g.constants.items())
    sizes = st.fixed_dictionaries({"batch": st.integers(1, 3), "time": st.integers(1, 9), "other": st.integers(1, 9)})
    runs = draw(st.lists(sizes, min_size=3, max_size=4, unique_by=lambda each: tuple(each.values())))
    return model, [
        {name: f32(g.random.normal(size=[run.get(size, size) for size in shape])) for name, shape in g.inputs.items()}
        for run in [*runs, runs[0]]
    ]


@pytest.mark.parametrize("examples", [48, pytest.param(1200, marks=pytest.mark.slow)], ids=["few", "many"])
def test_agrees_with_onnx_runtime(device, examples):
    @settings(max_examples=examples if device == "cpu" else examples // 4)
    @given(graphs())
    def agrees(case):
        model, runs = case
        note(onnx.printer.to_text(model))
        reference, sessions = oracle(model), [session_of(model, device, rewrites=each) for each in (True, False)]
        for feeds in runs:
            expected = reference.run(None, feeds)
            for session in sessions:
                assert_close(session.run(None, feeds), expected, terms=1)

    agrees()
