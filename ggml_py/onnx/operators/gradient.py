"""Gradient: reverse-mode differentiation of the trace, for dense layers and their losses."""

from collections.abc import Callable, Sequence

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import Unsupported
from ggml_py.ir.node import ancestors
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_float
from ggml_py.onnx.operators.training import TRAINING
from ggml_py.onnx.registry import operator

# From a result's gradient, the result, and the primitive's operands: each operand's gradient, before unbroadcasting.
_RULES: dict[str, Callable[..., Sequence[Array | None]]] = {
    "add": lambda d, y, a, b: (d, d),
    "subtract": lambda d, y, a, b: (d, -d),
    "multiply": lambda d, y, a, b: (d * b, d * a),
    "divide": lambda d, y, a, b: (d / b, -d * y / b),
    "maximum": lambda d, y, a, b: (d * (a > b), d * (a <= b)),
    "minimum": lambda d, y, a, b: (d * (a < b), d * (a >= b)),
    "where": lambda d, y, condition, a, b: (None, d * condition, d * ~condition),
    "matmul": lambda d, y, a, b: (d @ b.mT, a.mT @ d),
    "negative": lambda d, y, x: [-d],
    "exp": lambda d, y, x: [d * y],
    "log": lambda d, y, x: [d / x],
    "sqrt": lambda d, y, x: [d / (2 * y)],
    "tanh": lambda d, y, x: [d * (1 - y * y)],
    "sigmoid": lambda d, y, x: [d * y * (1 - y)],
    "softmax": lambda d, y, x: [y * (d - xp.sum(d * y, axis=-1, keepdims=True))],
    "sum": lambda d, y, x: [xp.broadcast_to(d, x.shape)],
    "mean": lambda d, y, x: [xp.broadcast_to(d * y.size / x.size, x.shape)],
    "broadcast": lambda d, y, x: [d],
    "reshape": lambda d, y, x: [xp.reshape(d, x.shape)],
    "transpose": lambda d, y, x: [xp.moveaxis(d, range(d.ndim), y.node.attrs["axes"])],
}


def _unbroadcast(gradient: Array, x: Array) -> Array:
    added = gradient.ndim - x.ndim
    stretched = [axis for axis in range(gradient.ndim) if axis < added or x.shape[axis - added] == 1]
    return xp.reshape(xp.sum(gradient, axis=stretched), x.shape)


@operator("Gradient", domain=TRAINING)
def gradient(*values: Array, xs: Sequence[str], y: str, zs: Sequence[str] = ()) -> tuple[Array, ...]:
    """The loader puts the values that `y`, `xs` and `zs` name before the node's own inputs."""
    count = len(xs) + len(zs)
    require(len(values) == 1 + 2 * count, f"needs {count} inputs, one for each name in xs and zs")
    result, named, given = values[0], [x.node for x in values[1 : 1 + count]], [x.node for x in values[1 + count :]]
    nodes = ancestors([result.node])
    if named != given or any(x.op != "input" for x in named[: len(xs)]):
        raise Unsupported("a gradient is taken only with respect to fed inputs, and at their own values")
    if any(node.op == "input" and node not in named for node in nodes):
        raise Unsupported(f"{y!r} depends on an input that is not in xs or zs, or on a loop or a data-dependent size")
    varying = set(named[: len(xs)])
    for node in nodes:
        if is_float(node.dtype) and not varying.isdisjoint(node.inputs):
            varying.add(node)
    gradients = {result.node: xp.ones_like(result)}
    for node in reversed(nodes):
        if node in varying and node in gradients and node.inputs:
            if (name := node.attrs["kind"] if node.op == "reduce" else node.op) not in _RULES:
                raise Unsupported(f"the gradient of {name}, in {node.origin}")
            for source, part in zip(node.inputs, _RULES[name](gradients[node], Array(node), *map(Array, node.inputs))):
                if source in varying and part is not None:
                    part = _unbroadcast(part, Array(source))
                    gradients[source] = gradients[source] + part if source in gradients else part
    return tuple(gradients.get(x, xp.zeros_like(Array(x))) for x in named[: len(xs)])
