"""The memory layouts that kernels can work on. An operand in any other is first copied to a dense one."""

from collections.abc import Callable
from functools import cache

from ggml_py.core.enums import Type
from ggml_py.core.node import Node
from ggml_py.raw import lib

Layout = Callable[[Node], bool]


@cache
def block_of(kind: Type) -> tuple[int, int]:
    """The elements and the bytes in one block."""
    return lib.ggml_blck_size(kind), lib.ggml_type_size(kind)


def _is_packed(node: Node, axes: tuple[int, ...]) -> bool:
    elements, stride = block_of(node.type)
    strides = node.nb
    for axis in axes:
        if strides[axis] != stride:
            return False
        stride *= node.ne[axis] // (1 if axis else elements)
    return True


def strided(node: Node) -> bool:
    return True


def rows(node: Node) -> bool:
    return _is_packed(node, (0,))


def vector_rows(node: Node) -> bool:
    """Rows that can be loaded 16 bytes at a time."""
    return dense(node) or (rows(node) and (block_of(node.type)[0] > 1 or not any(step % 16 for step in node.nb[1:])))


def dense(node: Node) -> bool:
    """Stricter than ggml's "contiguous", since some kernels read the strides of axes of size 1."""
    return _is_packed(node, (0, 1, 2, 3))


def channels_last(node: Node) -> bool:
    """A depthwise convolution's image [W, H, C, N] or kernel [W, H, 1, C], stored with C innermost."""
    if node.ne[2] == 1:
        return _is_packed(node, (3, 0, 1)) and node.nb[2] <= node.nb[0]
    return _is_packed(node, (2, 0, 1, 3))


def window_may_overlap(node: Node) -> bool:
    """Whether `acc` or `set` may write an element twice, in which case ggml's threads would race."""
    span = 4
    for stride, size in sorted(zip((4, *node.params[:3]), node.sources[1].ne)):
        if size > 1 and stride < span:
            return True
        span += (size - 1) * stride
    return False
