"""ggml's backward pass, and what it needs round it to be right."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggml_py.busy import busy
from ggml_py.core.arena import NativeGraph
from ggml_py.core.builder import TensorT, borrow
from ggml_py.core.enums import Op, Type
from ggml_py.core.graph import Graph
from ggml_py.core.graph_node import VIEWS, GraphNode
from ggml_py.core.layouts import window_may_overlap, window_places, writes_into
from ggml_py.core.operators import Operators
from ggml_py.core.tensor_base import TensorBase
from ggml_py.errors import Error, InvalidArgument, Unsupported
from ggml_py.raw import checked, ffi, lib

_MOST_TENSORS_PER_NODE = 16


def differentiate(context: Operators[TensorT], loss: TensorT, parameters: Sequence[TensorT]) -> list[TensorT]:
    forward = Graph(loss)
    _check_differentiable(loss, parameters, {node.tensor for node in forward.nodes})
    _check_nothing_is_overwritten(forward)
    handles = [borrow(context, node.tensor) for node in forward.nodes]
    room = _MOST_TENSORS_PER_NODE * len(handles)
    seed = context._start_with(context.new_tensor_1d(Type.F32, 1), 1.0)
    try:
        for node in forward.nodes:
            node.tensor.handle.flags = 0
            _restate(context, node)
        for parameter in parameters:
            parameter.set_param()
        checked.ggml_set_loss(loss.handle)
        graph = NativeGraph(handles, len(handles) + room, gradients=True)
        count = lib.ggml_graph_n_nodes(graph.handle)
        with busy(), context._lock:
            context._reserve(room)
            context._calls_left = 0
            checked.ggml_build_backward_expand(context._arena, graph.handle, [ffi.NULL] * (count - 1) + [seed.handle])
    except Error as error:
        raise Unsupported(f"cannot differentiate {loss!r}: {error}") from None
    finally:
        for node in forward.nodes:  # ggml also flags and names what it visits.
            node.tensor.handle[0] = node.snapshot[0]
    return _separate_gradients(context, graph, parameters)


def _restate(context: Operators[TensorT], node: GraphNode) -> None:
    """Where ggml would refuse the node's gradient or get it wrong, put the same function in another way."""
    handle = node.tensor.handle
    if node.op == Op.MUL_MAT and lib.ggml_is_transposed(handle.src[1]):
        handle.src[1] = context.cont(node.sources[1].tensor).handle
    elif node.op == Op.SET and node.type == Type.F32 and node.size and window_may_overlap(node):
        # A sum of the elements that are not overwritten.
        target, window = node.operands
        places, last_writer = window_places(node), np.full(target.size, -1)
        np.put(last_writer, places, np.arange(window.size))
        survivors = last_writer < 0, last_writer[places] == np.arange(window.size)
        for slot, (operand, survives) in enumerate(zip(node.operands, survivors)):
            mask = context.new_tensor_4d(Type.F32, *operand.ne)
            context._start_with(mask, survives.reshape(operand.ne[::-1]).astype(np.float32))
            handle.src[slot] = context.mul(context.tensor_at(operand.tensor.handle), mask).handle
        handle.op = Op.ACC


def _separate_gradients(
    context: Operators[TensorT], graph: NativeGraph, parameters: Sequence[TensorT]
) -> list[TensorT]:
    """Each has memory that nothing else reads, so that it may be changed in place."""
    found = [lib.ggml_graph_get_grad(graph.handle, parameter.handle) for parameter in parameters]
    uses: Counter[Any] = Counter(found)
    for index in range(lib.ggml_graph_n_nodes(graph.handle)):
        uses.update(lib.ggml_graph_node(graph.handle, index).src)
    gradients = []
    for parameter, handle in zip(parameters, found):
        if not handle:  # The parameter reaches the loss only through steps, signs or indices.
            gradients.append(context.fill(parameter, 0))
        elif uses[handle] > 1 or handle.view_src or handle.op == Op.NONE:
            gradients.append(context.cont(context.tensor_at(handle)))
        else:
            gradients.append(context.tensor_at(handle))
    return gradients


def _check_differentiable(loss: TensorBase, parameters: Sequence[TensorBase], nodes: set[TensorBase]) -> None:
    if loss.shape != (1,) or loss.type != Type.F32:
        raise InvalidArgument(f"the loss must be one F32 value, not {loss!r}")
    if not isinstance(parameters, Sequence) or not parameters:
        raise InvalidArgument(f"expected a list of parameters, not {parameters!r}")
    for parameter in parameters:
        if not isinstance(parameter, TensorBase) or parameter.op != Op.NONE or parameter.type != Type.F32:
            raise InvalidArgument(f"a parameter must be an F32 leaf, not {parameter!r}")
        if parameter not in nodes:
            raise InvalidArgument(f"the loss does not depend on {parameter!r}")


def _check_nothing_is_overwritten(graph: Graph) -> None:
    """The backward pass follows operands, and reads their values after the whole forward pass.

    So every write to an operand's elements must be one that the operand was made from.
    """
    writes: dict[GraphNode, list[GraphNode]] = defaultdict(list)
    for node in graph.nodes:
        if node.computes and node.base:
            writes[node.base].append(node)
    made_from: dict[GraphNode, frozenset[GraphNode]] = defaultdict(frozenset)
    for node in graph.nodes:
        if node.op in VIEWS:
            made_from[node] = made_from[node.sources[0]]
            continue
        if node.destination_slot is not None:
            made_from[node] = made_from[node.sources[node.destination_slot]] | {node}
        for slot, source in enumerate(node.sources):
            is_destination = slot == node.destination_slot
            if source is None or (is_destination and node.op in (Op.CPY, Op.SET, Op.SET_ROWS)):
                continue
            for write in writes[source.root]:
                if is_destination and write is node:
                    break
                if write not in made_from[source] and writes_into(write, source):
                    raise Unsupported(f"cannot differentiate {node}, since {write} overwrites its operand")
