"""What the compiler knows of a device, and what it gives the device's back ends to lower."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.placement import Placement
from ggml_py.compiler.plan import AliasKind, Dispatch, Status
from ggml_py.compiler.views import View
from ggml_py.ir.node import Node


class PlacedGraph(NamedTuple):
    """The IR after its passes, with a place for each node."""

    mode: Mode
    nodes: list[Node]
    placement: Placement
    wide: set[Node]  # these keep their bits even in half precision
    watched: set[Node]  # these would be amplifiers, had their kernels not been able to report large operands
    kept: set[Node]  # on the device, and read by the host or the caller
    on_host: set[Node]  # wanted there
    unfused: set[Node]  # these are written to memory, and not fused into their readers
    in_place: dict[Node, list[Node]]  # results that overwrite an argument, each with its chain of updates from that


class LoweredAlias(NamedTuple):
    kind: AliasKind
    output: Node
    input: Node
    store: View


class LoweredStage:
    def __init__(self) -> None:
        self.uploads: list[tuple[Node, View]] = []
        self.aliases: list[LoweredAlias] = []
        self.dispatches: list[Dispatch] = []
        self.downloads: list[tuple[Node, View]] = []


class Lowered(NamedTuple):
    stages: list[LoweredStage]
    status: Status | None


class Target(Protocol):
    where: str
    overlaps_dispatches: bool  # unless there is a barrier between them
    fastest_mode: Mode = Mode.HALF
    runs_scans: bool = False

    def half_roundoff(self) -> float | None:
        """The unit roundoff of its 16-bit operands, if it has any."""

    def can_watch(self, node: Node) -> bool:
        """Whether the kernel for a sigmoid or for attention can report that what it saturates is large."""
        return False

    def weight_passes(self, mode: Mode) -> Sequence[Pass]:
        """Rewrites into ggml's quantised matmuls, whose operands are then kept in range."""
        return ()

    def passes(self, nodes: Sequence[Node], mode: Mode) -> Sequence[Pass]:
        """Rewrites into what this device runs best."""

    def declines(self, node: Node) -> str | None:
        """Why the node must run on the host, if it must."""

    def lower(self, graph: PlacedGraph) -> Lowered: ...
