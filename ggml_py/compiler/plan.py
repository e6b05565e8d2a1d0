"""What the compiler decides about a trace, and every execution context lowers alike."""

from typing import NamedTuple

from ggml_py.compiler.checks import RangeCheck
from ggml_py.compiler.modes import Arithmetic
from ggml_py.compiler.placement import Placement
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Scope


class Plan(NamedTuple):
    where: str
    arithmetic: Arithmetic
    scope: Scope
    nodes: list[Node]
    outputs: list[Node]  # the results, then those of the measures
    measures: list[RangeCheck]
    unscaled: list[int]  # the arguments that must not be too faint for float16
    placement: Placement
    wide: set[Node]  # these keep their bits even in half arithmetic
    kept: set[Node]  # on the device, and read by the host or the caller
    on_host: set[Node]  # wanted there
    unfused: set[Node]  # these are written to memory, and not fused into their readers
