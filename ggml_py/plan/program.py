from typing import NamedTuple

from ggml_py.trace.node import Node, ancestors, apply
from ggml_py.trace.values import resolve_attrs


class Result(NamedTuple):
    node: Node
    to_host: bool = True
    reader: str = ""


class Program:
    def __init__(self, runtime, trace, results):
        self.results = results
        self.nodes = ancestors([r.node for r in results])

    def run(self, arguments, atoms):
        values = {}
        for n in self.nodes:
            values[n] = (arguments[n.attrs["position"]] if n.op == "input" else n.value if n.value is not None
                         else apply(n, [values[i] for i in n.inputs], resolve_attrs(n, atoms)))
        return [values[r.node].copy() for r in self.results]
