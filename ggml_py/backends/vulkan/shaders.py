"""From a generator and its arguments to a shader: write it, or find it written."""

import json
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from ggml_py import disk_cache
from ggml_py.backends.vulkan.kernel import GRID_WIDTH, Kernel, Limits, Pointer
from ggml_py.backends.vulkan.tuning import Choice
from ggml_py.compiler.views import View
from ggml_py.errors import Unsupported
from ggml_py.ir.node import current_trace
from ggml_py.ir.polynomials import Terms
from ggml_py.ir.sizes import Dim, Size, ceil_div, divides, product, same, total

_MOST_GROUPS = 65535
_MOST_RECENT = 1024  # layers repeat a few shaders
_MOST_ELEMENTS = (1 << 31) - (1 << 27)  # kernels index in 32 bits, and the grid overshoots


class Shader(NamedTuple):
    """Its dispatch's views span the memory that it touches."""

    spirv: bytes
    grid: tuple[Dim, Dim, Dim]
    parameters: tuple[Dim, ...]
    work: dict[str, Dim]  # the bytes that it touches, and its multiply-adds by their arithmetic
    choice: Choice | None = None


class _Written(NamedTuple):
    spirv: bytes
    parameters: list[Terms]


_recent: dict[Any, _Written] = {}


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(value) is kind:
        return change(value)
    if not isinstance(value, tuple):
        return value
    parts: list[Any] = [part if type(part) is int else _mapped(part, kind, change) for part in value]
    return tuple(parts) if type(value) is tuple else type(value)(*parts)


class _Operands:
    """Numbers the memory that a kernel touches. Offsets go into the addresses, so that one kernel serves them all."""

    def __init__(self) -> None:
        self.spans: dict[tuple[Any, Dim], View] = {}
        self.nbytes: list[Dim] = []  # of each view

    def pointing(self, view: View) -> View:
        if view.buffer.size > _MOST_ELEMENTS or view.size > _MOST_ELEMENTS:
            raise Unsupported(f"an array of shape {list(view.shape)} has more elements than a GPU kernel can index")
        distinct = (size for size, stride in zip(view.shape, view.strides) if not same(stride, 0))
        self.nbytes.append(product(distinct) * view.dtype.itemsize)
        first = 0 if view.runs_backwards else view.offset
        self.spans.setdefault((view.buffer, first), View(view.buffer, (view.buffer.size - first,), (1,), first))
        alignment = next(width for width in (8, 4, 2, 1) if divides(width, first))
        pointer = Pointer(list(self.spans).index((view.buffer, first)), view.dtype, alignment)
        return view._replace(buffer=pointer, offset=view.offset - first)  # type: ignore[arg-type]


def shader_for(
    limits: Limits,
    out: View,
    groups: Dim,
    generator: Callable[..., None],
    arguments: tuple[Any, ...],
    status: View | None,
    uses_matrices: bool,
    checks_range: bool = False,
) -> tuple[Shader, list[View]]:
    """And its views, the written one first."""
    operands = _Operands()
    _, status, arguments = _mapped((out, status, arguments), View, operands.pointing)

    def write() -> _Written | None:
        kernel = Kernel(limits, len(operands.spans), status, uses_matrices=uses_matrices, checks_range=checks_range)
        generator(kernel, *arguments)
        return _Written(kernel.finish(), [size.terms for size in kernel.parameters]) if kernel.fits_row else None

    for _ in range(2):
        key = (
            limits,
            generator,
            status,
            checks_range,
            _mapped(arguments, Size, lambda size: frozenset(size.terms.items())),
        )
        if written := _recent.get(key) or _from_disk(key, write):
            break
        arguments = _mapped(arguments, Size, int)  # too many sizes to pass: build them in
    assert written, f"a kernel cannot address {len(operands.spans)} arrays"
    if len(_recent) >= _MOST_RECENT:
        _recent.clear()
    _recent[key] = written
    parameters = tuple(map(current_trace().scope.polynomial, written.parameters))
    grid = (groups, 1, 1) if groups <= _MOST_GROUPS else (GRID_WIDTH, ceil_div(groups, GRID_WIDTH), 1)
    return Shader(written.spirv, grid, parameters, {"memory": total(operands.nbytes)}), list(operands.spans.values())


def _from_disk(key: Any, write: Callable[[], _Written | None]) -> _Written | None:
    name = repr(_mapped(key, FunctionType, lambda each: each.__name__)).encode()
    if content := disk_cache.read(name):
        header, spirv = content.split(b"\n", 1)
        return _Written(spirv, [{tuple(monomial): factor for monomial, factor in each} for each in json.loads(header)])
    if written := write():
        header = json.dumps([list(terms.items()) for terms in written.parameters]).encode()
        disk_cache.write(name, header + b"\n" + written.spirv)
    return written
