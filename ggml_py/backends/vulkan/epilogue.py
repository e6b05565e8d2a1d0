"""Fused elementwise primitives, ending in a store. Every kernel finishes its results with one."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.functions import DIVISIONS, FUNCTIONS
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.values import BOOL, F32, I32, I64, Value
from ggml_py.compiler.checks import Fault
from ggml_py.compiler.precision import LARGEST_WATCHED
from ggml_py.compiler.views import View, merge_views
from ggml_py.ir.sizes import Dim, divides, same

LARGEST_FLOAT16 = 65504
# Some axes of the result, and a position in them counted in that order.
Position = tuple[Sequence[int], Value]


class Term(NamedTuple):
    op: str  # a primitive; or "root" or "twin" for the kernel's own results, "load" of a view, or "number" of bytes
    dtype: np.dtype
    inputs: tuple[int, ...] = ()
    detail: Any = None
    is_watched: bool = False  # a large operand is then a fault of range


def viewed_terms(terms: Sequence[Term], change: Callable[[View], View]) -> tuple[Term, ...]:
    return tuple(term._replace(detail=change(term.detail)) if term.op == "load" else term for term in terms)


class Epilogue(NamedTuple):
    terms: tuple[Term, ...]
    out: View
    shifts: View | None = None  # of the shape of `out`: each result goes this many steps further
    step: Dim = 0

    @classmethod
    def copying(cls, source: View, out: View) -> "Epilogue":
        return cls((Term("load", source.dtype, detail=source),), out)

    @classmethod
    def storing(cls, out: View, dtype: np.dtype) -> "Epilogue":
        return cls((Term("root", dtype),), out)

    def viewed(self, change: Callable[[View], View]) -> "Epilogue":
        return Epilogue(
            viewed_terms(self.terms, change), change(self.out), self.shifts and change(self.shifts), self.step
        )

    def merged(self) -> "Epilogue":
        """With as few axes as its views allow."""
        views = [*(term.detail for term in self.terms if term.op == "load"), self.out]
        views += [self.shifts] if self.shifts else []
        merged = iter(merge_views(views, self.out.order))
        return self.viewed(lambda _: next(merged))

    @property
    def stores_half(self) -> bool:
        """Whether a float32 result is kept in 16 bits."""
        return self.out.dtype.itemsize < self.terms[-1].dtype.itemsize

    @property
    def can_raise(self) -> bool:
        return any(
            term.op == "check_index" or (term.op in DIVISIONS and term.dtype.kind in "iu") for term in self.terms
        )

    @property
    def addend(self) -> View | None:
        """What is added to the root before anything else reads it."""
        readers = [term for term in self.terms if any(self.terms[at].op == "root" for at in term.inputs)]
        if len(readers) != 1 or readers[0].op != "add":
            return None
        return next((self.terms[at].detail for at in readers[0].inputs if self.terms[at].op == "load"), None)

    def lanes(self, axis: int) -> int:
        """How many neighbours along an axis one thread should finish: 16 bytes' worth, if the result allows."""
        if not self.out.ndim or not same(self.out.strides[axis], 1):
            return 1
        if self.shifts and not (same(self.shifts.strides[axis], 0) and divides(8, self.step)):
            return 1
        if any(term.op in DIVISIONS and term.dtype.itemsize == 8 for term in self.terms):
            return 1  # each is a long routine, and several at once spill Intel's registers
        widths = (8, 4) if self.out.dtype.itemsize <= 2 else (4,)
        return next((width for width in widths if divides(width, self.out.shape[axis])), 1)

    def store(self, kernel: Kernel, positions: Sequence[Position], root: Sequence[Value] = (), lanes: int = 1) -> None:
        self.begin(kernel, positions, lanes)(root)

    def begin(self, kernel: Kernel, positions: Sequence[Position], lanes: int) -> Callable[..., None]:
        """Start the loads, and return what finishes the job given the root's values. Loads begun together overlap.

        Lanes lie along the last axis of the last position.
        """
        axis = positions[-1][0][-1] if lanes > 1 else 0

        def offset(view: View) -> Any:
            return sum(kernel.offset(view, axes, index) for axes, index in positions)

        evaluate = begin_terms(kernel, self.terms, offset, axis, lanes)
        place = offset(self.out)
        if self.shifts:
            place += kernel.read(self.shifts, offset(self.shifts))[0].to(I32) * kernel.size(self.step)

        def finish(root: Sequence[Value], twin: Sequence[Value] = (), *, check_root: bool = False) -> None:
            results = evaluate(root, twin)
            lost = [~(abs(value) < math.inf) for value in (*root, *twin)] if check_root and kernel.checks_range else []
            if self.stores_half:
                lost += [abs(value) > LARGEST_FLOAT16 for value in results]
            kernel.write(self.out, place, results, axis)
            if lost:
                kernel.fail(any_of(lost), Fault.RANGE)

        return finish


def begin_terms(
    kernel: Kernel, terms: Sequence[Term], offset: Callable[[View], Any], axis: int, lanes: int
) -> Callable[..., list[Value]]:
    """Start the loads, and return what gives the last term's values from the root's."""
    loaded = {
        at: kernel.read(term.detail, offset(term.detail), axis, lanes)
        for at, term in enumerate(terms)
        if term.op == "load"
    }

    def evaluate(root: Sequence[Value], twin: Sequence[Value] = ()) -> list[Value]:
        values: list[Sequence[Value]] = []
        for at, term in enumerate(terms):
            if term.op == "number":
                number = np.frombuffer(term.detail, term.dtype).item()
                values.append([kernel.constant(number, storage.register_type(term.dtype))] * lanes)
            elif term.inputs:
                dtype, operands = terms[term.inputs[0]].dtype, zip(*(values[each] for each in term.inputs))
                values.append([_apply(kernel, term, dtype, *each) for each in operands])
            else:
                values.append(twin if term.op == "twin" else loaded.get(at, root))
        return list(values[-1])

    return evaluate


def any_of(conditions: Sequence[Value]) -> Value:
    return functools.reduce(operator.or_, conditions)


def _apply(kernel: Kernel, term: Term, source: np.dtype, x: Value, *others: Value) -> Value:
    type_ = storage.register_type(term.dtype)
    if term.is_watched:
        kernel.fail(abs(x) > LARGEST_WATCHED, Fault.RANGE)
    if term.op == "bitcast":
        return storage.unpack([word.opaque() for word in storage.pack([x], source)], term.dtype, 1)[0]
    if term.op == "check_index":
        size, from_end = kernel.value(kernel.size(term.detail[0])).to(I64), term.detail[1]
        outside = (x < (-size if from_end else 0)) | (x >= size)
        kernel.fail(outside, Fault.INDEX, x, size)
        return outside.select(0, (x < 0).select(x + size, x))
    if term.op == "cast":
        wraps = x.type == F32 and type_ not in (F32, BOOL) and term.dtype.itemsize < 4
        result = (x.to(I32) if wraps else x).to(type_)
    else:
        if term.op in DIVISIONS and type_ != F32:
            kernel.fail(others[0].equals(0), Fault.DIVISION)
        result = FUNCTIONS[term.op](x, *others)
        if term.op in ("add", "subtract", "multiply") and type_ == F32:
            result.exactly()  # as written: (x + big) - big is how some models round
    return storage.as_stored(result, term.dtype)
