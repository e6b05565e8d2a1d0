"""The memory layouts that kernels can work on. An operand in any other is first copied to a dense one."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace

import numpy as np

from ggml_py.core.enums import Op, Type
from ggml_py.core.graph_node import GraphNode
from ggml_py.raw import lib

Layout = Callable[[GraphNode], bool]


@cache
def block_of(kind: Type) -> tuple[int, int]:
    """The elements and the bytes in one block."""
    return lib.ggml_blck_size(kind), lib.ggml_type_size(kind)


def _is_packed(node: GraphNode, axes: tuple[int, ...]) -> bool:
    elements, stride = block_of(node.type)
    strides = node.nb
    for axis in axes:
        if strides[axis] != stride:
            return False
        stride *= node.ne[axis] // (1 if axis else elements)
    return True


def strided(node: GraphNode) -> bool:
    return True


def rows(node: GraphNode) -> bool:
    return _is_packed(node, (0,))


def vector_rows(node: GraphNode) -> bool:
    """Rows that can be loaded 16 bytes at a time."""
    return dense(node) or (rows(node) and (block_of(node.type)[0] > 1 or not any(step % 16 for step in node.nb[1:])))


def dense(node: GraphNode) -> bool:
    """Stricter than ggml's "contiguous", since some kernels read the strides of axes of size 1."""
    return _is_packed(node, (0, 1, 2, 3))


def channels_last(node: GraphNode) -> bool:
    """A depthwise convolution's image [W, H, C, N] or kernel [W, H, 1, C], stored with C innermost."""
    if node.ne[2] == 1:
        return _is_packed(node, (3, 0, 1)) and node.nb[2] <= node.nb[0]
    return _is_packed(node, (2, 0, 1, 3))


def window_may_overlap(node: GraphNode) -> bool:
    """Whether `acc` or `set` may write an element twice, in which case ggml's threads would race."""
    span = 4
    for stride, size in sorted(zip((4, *node.params[:3]), node.sources[1].ne)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False


def window_places(node: GraphNode) -> np.ndarray:
    """The flat index in the result at which `acc` or `set` puts each element of its second operand."""
    *strides, offset = node.params[:4]
    grid = np.indices(node.sources[1].ne[::-1], sparse=True)
    return np.ravel(sum((axis * stride for axis, stride in zip(grid[::-1], (4, *strides))), offset)) // 4


def _footprint(node: GraphNode, ne: Sequence[int], nb: Sequence[int], offset: int = 0) -> np.ndarray:
    """An array with no memory, which must not be read, laid out like these elements of the node."""
    elements, size = block_of(node.type)
    interface = {
        "data": (size + node.snapshot.view_offs + offset, True),  # Any start but null would do.
        "shape": (ne[0] // elements, *ne[1:]),
        "strides": tuple(nb),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def writes_into(write: GraphNode, other: GraphNode) -> bool:
    """Whether a node that works in place may change an element of another view of the same tensor."""
    if write.op in (Op.ACC, Op.SET):
        *strides, offset = write.params[:4]
        written = _footprint(write, write.sources[1].ne, (4, *strides), offset)
    else:
        written = _footprint(write, write.ne, write.nb)
    read = _footprint(other, other.ne, other.nb)
    return np.may_share_memory(written, read, max_work=100_000)  # type: ignore[arg-type]
