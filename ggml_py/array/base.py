"""The symbolic array: operators, indexing, and how Python and numpy values become arrays."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ggml_py.errors import InvalidArgument, InvalidType, OutOfRange, Unsupported
from ggml_py.ir import ops
from ggml_py.ir.node import Node, constant, copied, from_sizes
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, Shape, Size, ceil_div
from ggml_py.ir.values import read_sizes, read_value

Axes: TypeAlias = int | Sequence[int] | None
_WEAK = (bool, int, float, Size)  # these take the dtype of the arrays beside them
FLOAT32 = np.dtype(np.float32)


def _binary(op: str, *, swap: bool = False, floating: bool = False) -> Callable[[Array, ArrayLike], Array]:
    def method(self: Array, other: ArrayLike) -> Array:
        return elementwise(op, *((other, self) if swap else (self, other)), floating=floating)

    return method


class Array:
    """An array whose shape and dtype are known and whose elements will be computed later.

    A size in `shape` may be symbolic. It still acts as an integer.
    """

    __slots__ = ("node",)
    __array_ufunc__ = None  # so that `numpy_array + array` comes to us

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return self.node.ndim

    @property
    def size(self) -> Dim:
        return self.node.size

    @property
    def T(self) -> Array:
        return Array(ops.transpose(self.node, tuple(reversed(range(self.ndim)))))

    @property
    def mT(self) -> Array:
        return Array(ops.swap_last_axes(self.node))

    def astype(self, dtype: DTypeLike) -> Array:
        return Array(ops.cast(self.node, np.dtype(dtype)))

    def value(self) -> np.ndarray:
        """The elements on this call. Other elements will be traced afresh."""
        return read_value(self.node)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise InvalidType("numpy cannot read a symbolic array: use gg.array's functions, or its value()")

    def sizes(self) -> list[Dim]:
        """The elements of an integer array, flat, as sizes: other elements can reuse the trace."""
        return read_sizes(self.node)

    def __bool__(self) -> bool:
        return bool(self.astype(bool).value())

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Array({self.dtype}{list(self.shape)})"

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        array = sys.modules[__package__]

        return array

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swap=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swap=True)
    __truediv__, __rtruediv__ = _binary("divide", floating=True), _binary("divide", swap=True, floating=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", swap=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swap=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swap=True)
    __and__, __rand__ = _binary("bitwise_and"), _binary("bitwise_and", swap=True)
    __or__, __ror__ = _binary("bitwise_or"), _binary("bitwise_or", swap=True)
    __xor__, __rxor__ = _binary("bitwise_xor"), _binary("bitwise_xor", swap=True)
    __lshift__, __rlshift__ = _binary("bitwise_left_shift"), _binary("bitwise_left_shift", swap=True)
    __rshift__, __rrshift__ = _binary("bitwise_right_shift"), _binary("bitwise_right_shift", swap=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swap=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swap=True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]

    def __neg__(self) -> Array:
        return elementwise("negative", self)

    def __pos__(self) -> Array:
        return self

    def __abs__(self) -> Array:
        return elementwise("abs", self)

    def __invert__(self) -> Array:
        return elementwise("bitwise_invert", self)

    def __matmul__(self, other: ArrayLike) -> Array:
        return matmul(self, other)

    def __rmatmul__(self, other: ArrayLike) -> Array:
        return matmul(other, self)

    def __getitem__(self, key: Any) -> Array:
        """numpy's integers, slices, `None` and `...`; or one integer array among slices."""
        node, axis = self.node, 0
        for part in _expand_ellipsis(key if isinstance(key, tuple) else (key,), self.shape):
            if part is None:
                node = ops.reshape(node, (*node.shape[:axis], 1, *node.shape[axis:]))
                axis += 1
            elif isinstance(part, slice):
                node = _slice_axis(node, axis, part)
                axis += 1
            else:
                indices = asarray(part)
                if indices.dtype.kind not in "iu":
                    raise InvalidType(f"indices must be integers, not {indices.dtype}")
                node = ops.take(node, _checked(part, indices.node, node.shape[axis]), axis)
                axis += indices.ndim
        return Array(node)


ArrayLike: TypeAlias = Array | np.ndarray | np.generic | Size | float


def _checked(index: Any, indices: Node, size: Dim) -> Node:
    if not isinstance(index, (int, Size)):
        return ops.check_index(indices, size)
    if not -size <= index < size:
        raise OutOfRange(f"index {index} is out of range for an axis of size {size}")
    return ops.scalar(index + size if index < 0 else index, ops.INT64)


def _expand_ellipsis(key: tuple[Any, ...], shape: Shape) -> list[Any]:
    used = [part for part in key if part is not None and part is not ...]
    if len(used) > len(shape) or sum(part is ... for part in key) > 1:
        raise OutOfRange(f"too many indices for an array of shape {list(shape)}")
    picks = [part for part in used if not isinstance(part, slice)]
    if len(picks) > 1 and any(asarray(part).ndim for part in picks):
        raise Unsupported("an index array can be combined only with slices; index in two steps")
    return [each for part in key for each in ([slice(None)] * (len(shape) - len(used)) if part is ... else [part])]


def _slice_axis(node: Node, axis: int, part: slice) -> Node:
    size, step = node.shape[axis], 1 if part.step is None else operator.index(part.step)
    ops.require(step != 0, "a slice's step cannot be 0")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(index: Any, default: Dim) -> Dim:
        if index is None:
            return default
        index = index if isinstance(index, Size) else operator.index(index)
        return max(index + size, low) if index < 0 else min(index, high)  # type: ignore[no-any-return]

    start, stop = bound(part.start, low if step > 0 else high), bound(part.stop, high if step > 0 else low)
    count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    if count < 0 or start < 0:
        start, count = 0, 0
    if (isinstance(count, int) and count <= 1) or (abs(step) > 1 and abs(step) > size):
        step = 1  # it is never taken, and a huge one would overflow the strides

    def along(value: Any, others: Sequence[Any]) -> tuple[Any, ...]:
        return (*others[:axis], value, *others[axis + 1 :])

    return ops.slice_(node, along(start, [0] * node.ndim), along(step, [1] * node.ndim), along(count, node.shape))


def is_foreign_array(value: Any) -> bool:
    """An array of a kind that numpy can read, such as an `OrtValue`, a `Tensor` or one of PyTorch's."""
    kind = type(value)
    return not issubclass(kind, (np.ndarray, np.generic, Array)) and (
        hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    )


def from_foreign_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidType(f"cannot read this {type(value).__name__} as an array: {error}") from error


def asarray(value: Any, /, *, dtype: DTypeLike | None = None) -> Array:
    """An array from an array, a number, a size or a list of them. Python floats become float32."""
    if isinstance(value, Array):
        return value if dtype is None else value.astype(dtype)
    value = from_foreign_array(value) if is_foreign_array(value) else value
    if isinstance(value, (np.ndarray, np.generic)):
        return Array(copied(np.asarray(value, dtype)))
    objects = np.array(value, object)
    if any(isinstance(element, Size) for element in objects.flat):
        return asarray(Array(from_sizes(objects, ops.INT64)), dtype=dtype)
    try:
        with np.errstate(over="ignore"):
            array = np.array(value, dtype)
            return Array(constant(array.astype(FLOAT32) if dtype is None and array.dtype == np.float64 else array))
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidArgument(f"cannot make an array of this {type(value).__name__}: {error}") from error


def result_type(*values: ArrayLike | np.dtype) -> np.dtype:
    """numpy's promotion, except that nothing becomes float64 unless an operand is."""
    strong = {
        value if isinstance(value, np.dtype) else value.dtype  # type: ignore[union-attr]
        for value in values
        if type(value) not in _WEAK
    }
    floats = {dtype for dtype in strong if is_float(dtype)}
    if floats:
        return floats.pop() if len(floats) == 1 else max(*floats, FLOAT32, key=lambda dtype: dtype.itemsize)
    if any(type(value) is float for value in values):
        return FLOAT32
    if strong <= {ops.BOOL} and any(type(value) in (int, Size) for value in values):
        return ops.INT64
    return strong.pop() if len(strong) == 1 else np.result_type(*strong, np.bool_)


def promote(*values: ArrayLike, floating: bool = False) -> list[Node]:
    operands = [value if type(value) in _WEAK else asarray(value) for value in values]
    dtype = result_type(*operands)
    dtype = FLOAT32 if floating and not is_float(dtype) else dtype
    return [asarray(value, dtype=dtype).node for value in operands]


def elementwise(op: str, *operands: ArrayLike, floating: bool = False) -> Array:
    nodes = promote(*operands, floating=floating)
    if op.startswith("bitwise") and is_float(nodes[0].dtype):
        raise InvalidType(f"{op} needs integers or booleans, not {nodes[0].dtype}")
    if op in ("subtract", "negative", "sign") and nodes[0].dtype == ops.BOOL:
        raise InvalidType(f"{op} needs numbers, not booleans")
    return Array(ops.elementwise(op, *nodes))


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = map(Array, promote(x1, x2))
    ops.require(a.ndim > 0 and b.ndim > 0, f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}")
    if a.ndim == 1:
        return matmul(a[None], b)[0] if b.ndim == 1 else matmul(a[None], b)[..., 0, :]
    return matmul(a, b[:, None])[..., 0] if b.ndim == 1 else Array(ops.matmul(a.node, b.node))


def normalize_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    ops.require(-ndim <= axis < ndim, f"axis {axis} is out of range for rank {ndim}")
    return axis % ndim


def normalize_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Non-negative and distinct. `None` is every axis."""
    if axes is None:
        return tuple(range(ndim))
    result = tuple(normalize_axis(axis, ndim) for axis in (axes if isinstance(axes, Sequence) else [axes]))
    ops.require(len(set(result)) == len(result), f"axes {axes} repeat")
    return result


def as_shape(shape: Dim | Sequence[Dim]) -> Shape:
    sizes = shape if isinstance(shape, (Sequence, np.ndarray)) else [shape]
    return tuple(size if isinstance(size, Size) else operator.index(size) for size in sizes)
