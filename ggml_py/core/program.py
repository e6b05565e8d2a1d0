"""Turns a graph into the `ggml_tensor`s that are computed.

They are copies, since ggml's scheduler rewires and allocates what it is given. That also leaves room to add steps: a
dense copy of an operand whose layout a kernel cannot read, a view that keeps ggml from fusing two nodes wrongly, and a
pause to check indices or to run Python.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ggml_py.core import transfer
from ggml_py.core.arena import Arena
from ggml_py.core.enums import Op, Prec, Type
from ggml_py.core.graph import Graph
from ggml_py.core.graph_node import GraphNode
from ggml_py.core.layouts import channels_last, dense, rows, strided, window_may_overlap, window_places
from ggml_py.core.quantize import QUANTIZED_TYPES
from ggml_py.core.rules import Indices, rule_for
from ggml_py.errors import Error, OutOfRange, Unsupported
from ggml_py.raw import checked, ffi, lib

_CONVOLUTIONS = (Op.CONV_2D, Op.CONV_3D, Op.CONV_TRANSPOSE_2D)
_ROUNDED_ON_GPU = (Op.MUL_MAT, Op.MUL_MAT_ID, Op.FLASH_ATTN_EXT, *_CONVOLUTIONS)


@dataclass(eq=False, slots=True)
class Step:
    handle: Any
    node: GraphNode
    """The node that this step computes, or prepares an operand for."""
    base: Step | None = None
    is_added: bool = False
    is_python: bool = False
    """Whether a pause computes it. It is scheduled like any other step, but no back end may run it."""


def _check_indices(handle: Any, node: GraphNode, indices: Indices) -> None:
    values, limit = transfer.read(handle), indices.limit(node)
    outside = values[(values < indices.lowest) | (values >= limit)]
    if outside.size:
        raise OutOfRange(f"{node}: index {outside[0]} is not from {indices.lowest} to {limit - 1}")


def _run_function(handle: Any, node: GraphNode) -> None:
    sources = handle.src[0 : len(node.operands)]
    values = node.tensor.context.functions[node.tensor.handle](
        *(transfer.decode(source, transfer.read(source)) for source in sources)
    )
    try:
        transfer.write(handle, transfer.encode(handle, values))
    except Error as error:
        raise type(error)(f"{node}: the function's result does not fit: {error}") from None


def _write_window(handle: Any, node: GraphNode) -> None:
    """`acc` or `set`, one element after another."""
    result, window = (transfer.read(source) for source in handle.src[0:2])
    (np.add.at if node.op == Op.ACC else np.put)(result.reshape(-1), window_places(node), window.reshape(-1))
    transfer.write(handle, result)


def _set_precision(handle: Any, node: GraphNode, exact: bool) -> None:
    """Settings that the user made on the node stay."""
    if lib.ggml_prec_get_acc(handle) == Prec.UNDEFINED:
        lib.ggml_prec_set_acc(handle, Prec.F32)
    all_f32 = node.sources[0].type == node.sources[1].type == Type.F32
    if exact and (all_f32 or node.op in _CONVOLUTIONS) and lib.ggml_prec_get_src(handle, 1) == Prec.UNDEFINED:
        lib.ggml_prec_set_src(handle, Prec.F32, 1)


class Program:
    def __init__(self, graph: Graph, alignment: int) -> None:
        """`alignment` is the multiple of bytes at which the devices' kernels need a view to start."""
        self.steps: list[Step] = []
        self.checks: list[Callable[[], None]] = []
        """To call before computing."""
        self.pauses: dict[Any, Callable[[], None]] = {}
        """By handle, what to call once that step is done."""
        self._alignment = alignment
        self._of: dict[GraphNode, Step] = {}
        self._overwritten = {node.base for node in graph.nodes if node.computes and node.base}
        self._arena = Arena(3 * sum(len(node.operands) for node in graph.nodes))
        for node in graph.nodes:
            self._add(node, exact=graph.precision == "exact")
        visible = [node for node in graph.nodes if node.op == Op.NONE] + graph.outputs
        self.kept = list({self._of[node.root]: None for node in visible if node.size})
        """The steps that the user sets or reads, whose memory is therefore never reused."""
        for step in self.kept:
            lib.ggml_set_output(step.handle)
            if step.node.op == Op.NONE:
                lib.ggml_set_input(step.handle)

    def _add(self, node: GraphNode, exact: bool) -> None:
        handle = ffi.new("struct ggml_tensor *", node.snapshot[0])
        base = self._of[node.base] if node.base else None
        step = self._of[node] = Step(handle, node, base)
        handle.flags, handle.src = 0, [ffi.NULL] * len(node.sources)
        if not node.size:
            handle.op, handle.view_src, handle.buffer, handle.data = Op.NONE, ffi.NULL, ffi.NULL, ffi.NULL
            return
        if base:
            handle.view_src, handle.buffer, handle.data = base.handle, ffi.NULL, ffi.NULL
        else:
            handle.buffer, handle.data = node.tensor.handle.buffer, node.tensor.handle.data
            if handle.buffer:  # The user can read it, so no fusion may skip it.
                lib.ggml_set_output(handle)
        is_apart = node.computes and self._must_stay_apart(node)
        for slot, source in enumerate(node.sources):
            if source is not None:
                operand = self._operand(node, slot) if node.computes else self._of[source].handle
                is_direct = source.size and source is not node and operand == self._of[source].handle
                handle.src[slot] = self._private_view(node, source) if is_apart and is_direct else operand
        if node.op in _ROUNDED_ON_GPU:
            _set_precision(handle, node, exact)
        elif node.op == Op.CONCAT and not all(operand.size for operand in node.operands):
            handle.op, handle.src = Op.CONT, [handle.src[0 if node.sources[0].size else 1], ffi.NULL]
        elif node.op == Op.CONV_2D_DW and not dense(node) and not self._has_channels_last(node):
            self._compute_densely(step)
        elif node.op == Op.CUSTOM:
            self._compute_in_python(step, _run_function)
        elif node.op in (Op.ACC, Op.SET) and window_may_overlap(node):
            self._compute_in_python(step, _write_window)
        self.steps.append(step)

    def _compute_in_python(self, step: Step, function: Callable[[Any, GraphNode], None]) -> None:
        step.handle.op = Op.SLEEP  # Any operator would do that the scheduler takes for a write, unlike a view.
        step.is_python = True
        self.pauses[step.handle] = partial(function, step.handle, step.node)

    def _must_stay_apart(self, node: GraphNode) -> bool:
        """Whether ggml might go wrong if it saw which nodes made this one's operands.

        Its fusions, Vulkan's reordering and the scheduler's copies between devices take it that memory is written
        once. A fused activation cannot be both factors of a product, and a fused `top_k` assumes its permutations.
        """
        operands = node.operands
        return (
            any(operand.root in self._overwritten for operand in operands)
            or len(set(operands)) < len(operands)
            or node.op == Op.TOP_K
        )

    def _private_view(self, node: GraphNode, source: GraphNode) -> Any:
        step = self._of[source]
        handle = checked.ggml_view_tensor(self._arena.handle, step.handle)
        handle.op, handle.src[0], handle.data = Op.RESHAPE, step.handle, ffi.NULL
        self.steps.append(Step(handle, node, step.base or step, is_added=True))
        return handle

    def _operand(self, node: GraphNode, slot: int) -> Any:
        source, rule = node.sources[slot], rule_for(node)
        handle = self._of[source].handle
        if not source.size:
            return handle
        for indices in rule.indices:
            if indices.slot == slot:
                return self._checked_indices(node, source, indices)
        layout = channels_last if self._has_channels_last(node) else rule.layout
        # Only kernels that read any strides, or that work on rows in place, add the offset of a view themselves.
        in_place = slot == node.destination_slot
        any_offset = layout is strided or (layout is rows and in_place)
        is_clobbered = source.root is node.base and not in_place  # while it is being read
        if layout(source) and (any_offset or self._is_aligned(source)) and not is_clobbered:
            return handle
        if in_place or (source.type in QUANTIZED_TYPES and not is_clobbered):
            where = f"strides {list(source.nb)} and offset {source.snapshot.view_offs}"
            raise Unsupported(f"{node}: operand {slot} is a view with {where}, which this device cannot use here")
        return self._dense_copy(node, source)

    def _has_channels_last(self, node: GraphNode) -> bool:
        """Whether this is a depthwise convolution that can run with its channels innermost."""
        is_wanted = node.op == Op.CONV_2D_DW and not dense(node)
        return is_wanted and all(channels_last(each) and self._is_aligned(each) for each in node.operands)

    def _compute_densely(self, step: Step) -> None:
        """Compute into a dense tensor, and let the step copy that to its own strides."""
        handle = checked.ggml_dup_tensor(self._arena.handle, step.handle)
        handle.op, handle.op_params, handle.src = step.handle.op, step.handle.op_params, step.handle.src
        self.steps.append(Step(handle, step.node, is_added=True))
        step.handle.op, step.handle.src = Op.CPY, [handle, step.handle]

    def _is_aligned(self, node: GraphNode) -> bool:
        return bool(node.snapshot.view_offs % self._alignment == 0)

    def _dense_copy(self, node: GraphNode, source: GraphNode) -> Any:
        is_apart = source.root in self._overwritten  # or a copy on another device could be out of date
        operand = self._private_view(node, source) if is_apart else self._of[source].handle
        handle = checked.ggml_cont(self._arena.handle, operand)
        self.steps.append(Step(handle, node, is_added=True))
        return handle

    def _checked_indices(self, node: GraphNode, source: GraphNode, indices: Indices) -> Any:
        """Indices that the user sets are checked before the run; those that the graph computes, in mid-run."""
        given = source.root.op == Op.NONE and source.root not in self._overwritten
        if given and dense(source) and self._is_aligned(source):
            handle = self._of[source].handle
            self.checks.append(partial(_check_indices, handle, node, indices))
        else:
            handle = self._dense_copy(node, source)
            self.pauses[handle] = partial(_check_indices, handle, node, indices)
        return handle


def disarm(handle: Any) -> None:
    """Zero a step whose pause failed, since the scheduler cannot be made to skip every step that follows."""
    transfer.write(handle, np.zeros_like(transfer.read(handle)))
