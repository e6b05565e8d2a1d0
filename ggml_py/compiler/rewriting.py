"""Rewriting a trace. A rule sees a node whose inputs are already rewritten, and may give a node of equal value."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from ggml_py.ir import ops, scans
from ggml_py.ir.node import Node, ancestors, current_trace
from ggml_py.ir.primitives import MOVEMENT
from ggml_py.ir.sizes import same

Rule = Callable[[Node], Node | None]


def rewrite(outputs: Sequence[Node], rules: Sequence[Rule], frozen: Collection[Node] = ()) -> list[Node]:
    trace = current_trace()
    new: dict[Node, Node] = {}
    for node in ancestors(outputs, stop_at=lambda node: node.is_constant or node in frozen):
        result = node
        if not node.is_constant and node not in frozen:
            trace.origin = node.origin
            result = ops.with_inputs(node, [new[source] for source in node.inputs])
            for rule in rules:
                if not result.is_constant and (better := rule(result)):
                    result = better
        new[node] = result
    return [new[output] for output in outputs]


def in_step(rules: Sequence[Rule], node: Node) -> Node | None:
    """A scan, with these rules applied to its step."""
    if node.op != "scan":
        return None
    (first, xs, invariants), step, origin = scans.operands_of(node), scans.step_of(node), node.origin
    results = rewrite([*step.after, *step.ys], rules, {*step.carry, *step.rows, *invariants})
    current_trace().origin = origin
    return scans.scan(first, xs, step._replace(after=results[: len(first)], ys=results[len(first) :]))


def unmoved(node: Node, also: Collection[str] = ()) -> Node:
    """The node whose elements this one only rearranges."""
    while node.op in MOVEMENT or node.op in also:
        node = node.inputs[0]
    return node


def in_same_order(x: Node) -> Node:
    """Without the moves that leave its elements in their order."""
    while x.op in ("reshape", "transpose") and x.inputs[0].ndim:
        moved = [axis for axis in x.attrs.get("axes", ()) if not same(x.inputs[0].shape[axis], 1)]
        if moved != sorted(moved):
            break
        (x,) = x.inputs
    return x


def scalar_value(node: Node) -> float | None:
    """The number that a one-element constant holds."""
    return float(node.value.item()) if node.value is not None and node.value.size == 1 else None


def either_order(node: Node, op: str) -> list[tuple[Node, Node]]:
    """A commutative node's operands, both ways round; nothing if it is another kind of node."""
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node.op == op else []


def factors(node: Node, depth: int = 4) -> tuple[float, Counter[Node]]:
    """A product taken apart, however it was bracketed: its constant coefficient and its other factors."""
    if (value := scalar_value(node)) is not None:
        return value, Counter()
    if depth and node.op == "multiply":
        (a, left), (b, right) = (factors(source, depth - 1) for source in node.inputs)
        return a * b, left + right
    if depth and node.op == "divide" and (divisor := scalar_value(node.inputs[1])):
        coefficient, rest = factors(node.inputs[0], depth - 1)
        return coefficient / divisor, rest
    if node.op == "pow" and (exponent := scalar_value(node.inputs[1])) in (2, 3):
        return 1.0, Counter({node.inputs[0]: int(exponent)})
    return 1.0, Counter([node])
