"""A kernel being written: its thread, its sizes, and loads and stores through views.

A generator sees views whose buffer is a `Pointer`. It must decide nothing by a symbolic size's value, since its code
is reused wherever the expressions are the same.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.fragments import Fragments
from ggml_py.backends.vulkan.opcodes import Constant
from ggml_py.backends.vulkan.spirv import Module
from ggml_py.backends.vulkan.tables import FIRST_ADDRESS, ROW_WORDS
from ggml_py.backends.vulkan.values import I32, I64, U32, U64, Type, Value
from ggml_py.compiler.checks import Fault
from ggml_py.compiler.views import View, merge_axes
from ggml_py.ir.sizes import Dim, Shape, Size, divides, same

GRID_WIDTH = 1 << 15  # workgroups in a row of the grid, where one row is not enough
THREADS = 256
Index = Value | int


class Limits(NamedTuple):
    subgroup_size: int
    core_count: int
    shared_bytes: int
    matrix: tuple[int, int, int] | None  # m, n and k of the device's cooperative matrices
    splits: bool  # whether three 16-bit matmuls are quicker than one in float32
    is_software: bool  # it takes long to compile long kernels
    has_integer_dots: bool = False
    fragments: Fragments | None = None  # of those matrices, where kernels can make use of them
    registers: int = 1 << 16  # for each thread
    shares_memory: bool = False  # with the host, so that kernels use mapped memory as they do any other


class Pointer(NamedTuple):
    position: int  # among the node's addresses
    dtype: np.dtype
    alignment: int  # in elements


def is_aligned(view: View, axis: int, width: int) -> bool:
    """Whether `width` elements along an axis, from a multiple of `width`, can be moved as one."""
    others = (stride for at, stride in enumerate(view.strides) if at != axis % view.ndim)
    return (
        same(view.strides[axis], 1)
        and getattr(view.buffer, "alignment", width) % width == 0
        and all(divides(width, size) for size in (view.shape[axis], view.offset, *others))
    )


class Kernel(Module):
    def __init__(
        self, limits: Limits, pointers: int, status: View | None, *, uses_matrices: bool, checks_range: bool = False
    ) -> None:
        """If it `checks_range`, it reports sums that are not finite, since safer arithmetic may do better."""
        super().__init__(has_float16=limits.matrix is not None, uses_matrices=uses_matrices)
        self.limits, self._status, self._pointers = limits, status, pointers
        self.threads, self.checks_range = THREADS, checks_range
        self.parameters: dict[Size, Value] = {}
        self._row = self.new_id()
        self._addresses = [self._argument(at, U64) for at in range(pointers)]
        self.thread = self.built_in("LocalInvocationIndex", U32).bits_as(I32)
        self.group = (self.workgroup[0] + self.workgroup[1] * GRID_WIDTH).bits_as(I32)

    def _argument(self, member: int, type_: Type) -> Value:
        """From the kernel's row of the table. It is loaded ahead of all other code, so that any block may use it."""
        type_id = self.type_id(type_)
        pointer = self.result(
            "prologue", "AccessChain", self.pointer("Uniform", type_id), self._row, self.constant(member, I32)
        )
        return Value(self, self.result("prologue", "Load", type_id, pointer), type_)

    @property
    def fits_row(self) -> bool:
        return FIRST_ADDRESS + 2 * self._pointers + len(self.parameters) <= ROW_WORDS

    def finish(self) -> bytes:
        assert self.threads % self.limits.subgroup_size == 0, f"{self.threads} threads are not whole subgroups"
        assert self.shared_bytes <= self.limits.shared_bytes, f"{self.shared_bytes} bytes do not fit in shared memory"
        members = [U64] * self._pointers + [I32] * len(self.parameters)
        block, word = self.intern("TypeStruct", *map(self.type_id, members)), FIRST_ADDRESS
        self.declare("decorations", "Decorate", block, Constant["Block"])
        for at, member in enumerate(members):
            self.declare("decorations", "MemberDecorate", block, at, Constant["Offset"], 4 * word)
            word += member.bits // 32
        self.declare_variable(self._row, "Uniform", block)
        for decoration in ("DescriptorSet", "Binding"):
            self.declare("decorations", "Decorate", self._row, Constant[decoration], 0)
        return self.assemble(self.threads)

    def size(self, size: Dim) -> Any:
        """A Python integer if it is fixed."""
        if isinstance(size, Size) and size not in self.parameters:
            self.parameters[size] = self._argument(self._pointers + len(self.parameters), I32)
        return self.parameters[size] if isinstance(size, Size) else size

    def unravel(self, index: Value, shape: Shape) -> list[Any]:
        coordinates: list[Any] = [0] * len(shape)
        moving = [axis for axis, size in enumerate(shape) if not same(size, 1)]
        for axis in reversed(moving[1:]):
            above = index // self.size(shape[axis])
            coordinates[axis], index = index - above * self.size(shape[axis]), above
        for axis in moving[:1]:
            coordinates[axis] = index
        return coordinates

    def dot(self, coordinates: Sequence[Any], strides: Shape) -> Any:
        return sum(at * self.size(stride) for at, stride in zip(coordinates, strides) if not same(stride, 0))

    def offset(self, view: View, axes: Sequence[int], index: Value) -> Any:
        """Where the `index`th element of these axes lies, from where their first does."""
        shape, (strides,) = merge_axes(tuple(view.shape[a] for a in axes), [tuple(view.strides[a] for a in axes)], same)
        return self.dot(self.unravel(index, shape), strides)

    def _address(self, view: View, offset: Index) -> Value:
        elements = self.value(offset + self.size(view.offset))
        return self._addresses[view.buffer.position] + (elements.to(I64) * view.dtype.itemsize).bits_as(U64)  # type: ignore[attr-defined]

    def read_words(self, view: View, offset: Index, count: int) -> list[Value]:
        address, nbytes = self._address(view, offset), count * view.dtype.itemsize
        if nbytes < 4:
            return [self.load(address, Type("uint", 8 * nbytes)).to(U32)]
        return [
            word
            for at in range(0, nbytes, 16)
            for word in self.load(address + at, U32.times(min(nbytes // 4, 4))).parts()
        ]

    def read(self, view: View, offset: Index, axis: int = 0, lanes: int = 1) -> list[Value]:
        """`lanes` neighbours along an axis, from a multiple of `lanes`."""
        if lanes == 1 or is_aligned(view, axis, lanes):
            return storage.unpack(self.read_words(view, offset, lanes), view.dtype, lanes)
        if same(view.strides[axis], 0):
            return self.read(view, offset) * lanes
        return [self.read(view, offset + lane * self.size(view.strides[axis]))[0] for lane in range(lanes)]

    def write(self, view: View, offset: Index, values: list[Value], axis: int = 0) -> None:
        if len(values) > 1 and not is_aligned(view, axis, len(values)):
            for lane, value in enumerate(values):
                self.write(view, offset + lane * self.size(view.strides[axis]), [value])
            return
        address, nbytes = self._address(view, offset), len(values) * view.dtype.itemsize
        words = storage.pack(values, view.dtype)
        for at in range(0, nbytes, 16):
            part = self.vector(words[at // 4 : at // 4 + 4])
            self.store(address + at, part.to(Type("uint", 8 * nbytes)) if nbytes < 4 else part)

    def fail(self, condition: Value, fault: Fault, *details: Value) -> None:
        """Leave word for the host, which looks when the graph has run."""
        assert self._status
        with self.when(condition):
            for at, value in enumerate((self.constant(fault, I64), *details)):
                self.write(self._status, at, [value.to(I64)])
