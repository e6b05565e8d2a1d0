"""oneDNN's primitives, made from descriptors: plain tuples whose sizes may be symbolic."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from ggml_py.backends.calls import RETURNS_STATUS, UNCHECKED, Calls, row
from ggml_py.backends.host_memory import allocate
from ggml_py.backends.memory import GROWTH, Allocation
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout
from ggml_py.backends.onednn.library import Handle, Library
from ggml_py.busy import Helpers, Job
from ggml_py.core import quotas

_WORK_FOR_THREADS, _COST_OF_ELEMENT = 1 << 20, 8  # in multiply-adds
_ENDLESS = 1 << 40  # bytes that the scratchpad claims to have, so that it can grow under the primitives
_REMEMBERED = 64  # a new shape's primitives have most of their descriptions in common
_KILOBYTES = {"brg_matmul": 340, "conv": 90}  # the large ones, by the name of their implementation


class Quantization(NamedTuple):
    """How a matmul decodes integer weights into its source's type. Each has a number for each block, or only one."""

    block: int
    scales: Layout
    zero_points: Layout


class Descriptor(NamedTuple):
    """`arguments` follow the engine in the C constructor: a Layout, a tuple of sizes, a number or None each.

    A post-op is (name, alpha, beta) or (name, Layout).
    """

    kind: str
    arguments: tuple[Any, ...]
    operands: tuple[int, ...]  # oneDNN's numbers for them, the result first, and without the post-ops'
    post_ops: tuple[tuple[Any, ...], ...] = ()
    alone: bool = False  # on one thread, however large
    quantization: Quantization | None = None


@functools.lru_cache(_REMEMBERED)
def describe(library: Library, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Handle:
    how, layout = ("tag", dnnl.ANY_LAYOUT) if strides is None else ("strides", dnnl.dims(strides))
    arguments = len(shape), dnnl.dims(shape), dnnl.type_code(dtype), layout
    return library.new("memory_desc", f"memory_desc_create_with_{how}", *arguments)


@functools.lru_cache(_REMEMBERED)
def _attributes(library: Library, post_ops: tuple[tuple[Any, ...], ...]) -> Handle:
    attributes = library.new("primitive_attr", "primitive_attr_create")
    chain = library.new("post_ops", "post_ops_create")
    for name, *details in post_ops:
        if name in dnnl.BINARY:
            library.call("post_ops_append_binary", chain, dnnl.BINARY[name], describe(library, *details[0]))
        else:
            library.call("post_ops_append_eltwise", chain, dnnl.ELTWISE[name], *map(ctypes.c_float, details))
    library.call("primitive_attr_set_post_ops", attributes, chain)
    # The library's own scratchpad belongs to the thread that made the primitive, and any thread may run a model.
    library.call("primitive_attr_set_scratchpad_mode", attributes, dnnl.OWN_SCRATCHPAD)
    return attributes


def _with_quantization(library: Library, others: Handle, quantization: Quantization, source: np.dtype) -> Handle:
    attributes = library.new("primitive_attr", "primitive_attr_clone", others)
    block, *layouts = quantization
    for name, (dtype, shape, _) in zip(("scales", "zero_points"), layouts):
        mask, groups = (0b11, (block, 1)) if len(shape) == 2 else (0, ())
        arguments = dnnl.WEIGHTS, mask, len(groups), dnnl.dims(groups), dnnl.TYPES[dtype.name]
        library.call(f"primitive_attr_set_{name}", attributes, *arguments)
    library.call("primitive_attr_set_fpmath_mode_v2", attributes, dnnl.MATH_MODES[source.name], 1)
    return attributes


def _is_small(descriptor: Descriptor) -> bool:
    kind, arguments, operands, *_ = descriptor
    shapes = [each[1] for each in arguments if isinstance(each, tuple) and isinstance(each[0], np.dtype)]
    if not shapes:
        return False
    work = _COST_OF_ELEMENT * sum(map(math.prod, shapes))
    if dnnl.WEIGHTS in operands:
        source, weights, *_, result = shapes
        work += math.prod(result) * (source[-1] if kind == "matmul" else math.prod(weights) // result[1])
    return work < _WORK_FOR_THREADS


class Team(NamedTuple):
    """What primitives are made for."""

    library: Library
    threads: int


class Lane:
    """Its primitives run one at a time, and share a scratchpad."""

    def __init__(self, library: Library) -> None:
        self._library, self.stream = library, library.new_stream()
        self.scratchpad = _memory(library, describe(library, np.dtype(np.uint8), (_ENDLESS,), (1,)))
        self._allocation: Allocation | None = None
        self._copies = allocate(1)

    def room_for_copies(self, nbytes: int) -> Allocation:
        if self._copies.nbytes < nbytes:
            self._copies = allocate(int(nbytes * GROWTH))
        return self._copies

    def reserve(self, nbytes: int) -> None:
        if self._allocation is None or self._allocation.nbytes < nbytes:
            self._allocation = allocate(int(nbytes * GROWTH))
            self._library.call("memory_set_data_handle", self.scratchpad, ctypes.c_void_p(self._allocation.address))


def _memory(library: Library, description: Any) -> Handle:
    return library.new("memory", "memory_create", description, library.engine, None)


class Runnable(Protocol):
    threads: int
    kilobytes: int  # roughly, of oneDNN's own memory

    @property
    def is_fast(self) -> bool: ...

    def at(self, lane: Lane, *addresses: int) -> Calls: ...


Made = tuple[Runnable, Any]  # with the layout of its packed weights


class _Bound(NamedTuple):
    """A primitive's operands in one lane, and the rows that run it on them."""

    memories: list[Handle]
    arguments: np.ndarray
    execution: bytes


class Primitive:
    """A descriptor with integer sizes. Layers of one shape share it, each with its own addresses."""

    def __init__(self, team: Team, descriptor: Descriptor, weights: Handle | None = None) -> None:
        """`weights` stands for the layout that the descriptor leaves open."""
        kind, arguments, operands, post_ops, alone, quantization = descriptor
        self._library = library = team.library
        converted = [self._converted(each, weights) for each in arguments]
        if kind == "reorder":
            converted = [converted[0], library.engine, converted[1], library.engine]
        else:
            converted.insert(0, library.engine)
        self._operands = [*operands, *(dnnl.post_op_argument(at) for at, op in enumerate(post_ops) if len(op) == 2)]
        self._handle: Handle | None = None
        self._compiling: Job[Handle] | None = None
        self.threads = 1 if alone or _is_small(descriptor) else team.threads  # it must run with as many
        self._bound: dict[Lane, _Bound] = {}
        library.openmp.set_threads(self.threads)
        attributes, self._given_layouts = _attributes(library, post_ops), {}
        if quantization:
            attributes = _with_quantization(library, attributes, quantization, arguments[0][0])
            layouts = zip((dnnl.WEIGHT_SCALES, dnnl.WEIGHT_ZERO_POINTS), quantization[1:])
            self._given_layouts = {operand: describe(library, *layout) for operand, layout in layouts}
        self._description = library.new("primitive_desc", f"{kind}_primitive_desc_create", *converted, attributes)
        # On a processor with AVX-512, the AVX2-VNNI kernels give a group's last channels wrong post-op operands.
        while library.has_avx512 and "avx2_vnni" in self.implementation:
            library.call("primitive_desc_next_impl", self._description)
        self.kilobytes = next((size for name, size in _KILOBYTES.items() if name in self.implementation), 40)

    def _converted(self, argument: Any, weights: Handle | None) -> Any:
        if not isinstance(argument, tuple):
            return ctypes.c_float(argument) if isinstance(argument, float) else argument
        if not isinstance(argument[0], np.dtype):
            return dnnl.dims(argument)
        return weights if weights and argument[2] is None else describe(self._library, *argument)

    @property
    def implementation(self) -> str:
        """Such as "brg_conv_fwd:avx2". Where one wraps another, a "+" joins their names."""
        name = ctypes.c_char_p()
        self._library.call("primitive_desc_query", self._description, dnnl.QUERY_IMPLEMENTATION, 0, ctypes.byref(name))
        return (name.value or b"").decode()

    @functools.cached_property
    def is_fast(self) -> bool:
        """oneDNN's reference code is up to a thousand times slower than its kernels."""
        return not self.implementation.split("+")[-1].startswith(("ref", "simple"))

    def _layout_of(self, operand: int) -> ctypes.c_void_p:
        if operand in self._given_layouts:
            return self._given_layouts[operand]
        query = self._library.c.dnnl_primitive_desc_query_md
        return ctypes.c_void_p(query(self._description, dnnl.QUERY_ARGUMENT, operand))

    def weights_layout(self) -> Handle:
        return self._library.new("memory_desc", "memory_desc_clone", self._layout_of(dnnl.WEIGHTS))

    def compile_on(self, helpers: Helpers) -> None:
        """Starts to generate its code."""
        if not (self._handle or self._compiling):
            self._compiling = helpers.submit(self._compiled)

    def _compiled(self) -> Handle:
        quotas.check_headroom()
        self._library.openmp.set_threads(self.threads)
        return self._library.new("primitive", "primitive_create", self._description)

    def _bind(self, lane: Lane) -> _Bound:
        library, entries = self._library, self._library.entries
        if self._handle is None:
            compiling, self._compiling = self._compiling, None
            self._handle = compiling.result() if compiling else self._compiled()
            # The primitive has a copy of the description, which is most of its size. Let the original go.
            library.call("primitive_get_primitive_desc", self._handle, ctypes.byref(copy := Handle()))
            self._description = copy
        lane.reserve(library.c.dnnl_memory_desc_get_size(self._layout_of(dnnl.SCRATCHPAD)))
        memories = [_memory(library, self._layout_of(each)) for each in self._operands]
        pairs = zip((*self._operands, dnnl.SCRATCHPAD), (*memories, lane.scratchpad))
        arguments = np.array([(operand, memory.value) for operand, memory in pairs], np.int64)
        call = self._handle.value, lane.stream.value, len(arguments), arguments.ctypes.data
        threads = row(entries.set_threads, UNCHECKED, self.threads, 0, 0, 0)
        return _Bound(memories, arguments, threads + row(entries.execute, RETURNS_STATUS, *call))

    def at(self, lane: Lane, *addresses: int) -> Calls:
        """What runs it on the operands at these addresses."""
        if lane not in self._bound:
            self._bound[lane] = self._bind(lane)
        point, (memories, _, execution) = self._library.entries.point, self._bound[lane]
        pointing = [row(point, UNCHECKED, memory.value, address, 0, 0) for memory, address in zip(memories, addresses)]
        return Calls(b"".join([*pointing, execution]), self)
