"""What the compiler makes of a trace. A plan is data: it holds no memory, no compiled code and nothing of any one run.

The arrays that the host sees during a run go by numbers, and are called values.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from ggml_py.compiler.checks import RangeCheck
from ggml_py.compiler.memory_planning import MemoryLayout
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.views import View
from ggml_py.ir.guards import Guard
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Dim, Shape

AliasKind = Literal["append", "update"]


class Dispatch(NamedTuple):
    """One kernel on some views."""

    kernel: Any  # a back end's record of which, and in what configuration
    reads: tuple[View, ...]
    write: View
    label: str
    shape: Shape  # of the result, for people to read: `write` may only span its memory
    work: Dim = 0  # elements that it touches, where the back end wants to know
    origin: str = ""
    barrier: bool = True  # or else it may overlap the dispatches since the last barrier


class Cursor(NamedTuple):
    """How a view of a loop's body moves: by `stride` elements on each step, or back and forth if it `alternates`."""

    stride: Dim = 0
    alternates: bool = False


class Loop(NamedTuple):
    """A kernel that repeats some dispatches, once all before it have ended. Its own views are all that outlive it."""

    steps: Dim
    body: tuple[Dispatch, ...]  # as on the first step
    cursors: tuple[tuple[Cursor, ...], ...]  # for each one's views, the written one first


class HostStep(NamedTuple):
    """A primitive's reference implementation, on values."""

    op: str
    inputs: tuple[int, ...]
    output: int
    dtype: np.dtype
    attrs: dict[str, Any]
    origin: str
    reason: str  # why it is on the host; empty if it only moves elements


class Transfer(NamedTuple):
    value: int
    view: View


class Alias(NamedTuple):
    """An output that lies in an input's memory.

    "append": it begins with the input, and takes its memory if that has room which nothing else can see.
    "update": it is the input with blocks replaced, and the caller has given that up for it.
    """

    kind: AliasKind
    output: int
    input: int
    shape: Shape
    store: View  # the output with any room


class Stage(NamedTuple):
    """What runs between two visits to the host, in this order."""

    host_steps: tuple[HostStep, ...]
    uploads: tuple[Transfer, ...]
    aliases: tuple[Alias, ...]
    dispatches: tuple[Dispatch, ...]
    downloads: tuple[Transfer, ...]


class Status(NamedTuple):
    """Where kernels report faults, and whose each report is."""

    view: View
    origins: tuple[str, ...]


class Plan(NamedTuple):
    where: str  # "cpu" or "gpu"
    mode: Mode
    hints: tuple[int, ...]  # each symbol's value on the call that was traced
    guards: tuple[Guard, ...]
    steering: tuple[int, ...]  # the arguments whose elements the guards read

    value_count: int
    arguments: dict[int, int]  # a value, and the argument that it is
    constants: dict[int, Node]
    shape_steps: tuple[HostStep, ...]  # these depend on sizes alone, and run once for each shape
    stages: tuple[Stage, ...]
    memory: dict[str, MemoryLayout]  # by memory space
    outputs: tuple[int, ...]
    borrowed: tuple[bool, ...]  # for each output, that it is not new, so that the caller gets a copy

    status: Status | None
    unscaled: tuple[int, ...]  # the arguments that must be loud enough for float16
    range_checks: tuple[tuple[int, RangeCheck], ...]  # each with the value that has its sums
