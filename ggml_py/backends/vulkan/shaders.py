"""From a generator and its arguments to a step: write the kernel, or find it written, and make it a ggml node."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from ggml_py.backends.binding import Binding, address_of
from ggml_py.backends.vulkan.device import Gpu, Pipeline
from ggml_py.backends.vulkan.kernel import GRID_WIDTH, Kernel, Pointer
from ggml_py.backends.vulkan.kernel_cache import Written, cached
from ggml_py.compiler.steps import GraphStep
from ggml_py.compiler.views import View
from ggml_py.errors import Unsupported
from ggml_py.ir.node import current_trace
from ggml_py.ir.sizes import Dim, Size, ceil_div, divides
from ggml_py.raw import checked, ffi, lib

_MOST_GROUPS = 65535
_MOST_PARAMETERS = len(ffi.new("struct ggml_vk_launch *").params)
_MOST_ELEMENTS = (1 << 31) - (1 << 27)  # kernels index in 32 bits, and the grid overshoots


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

    def pointing(self, view: View) -> View:
        if view.buffer.size > _MOST_ELEMENTS or view.size > _MOST_ELEMENTS:
            raise Unsupported(f"an array of shape {list(view.shape)} has more elements than a GPU kernel can index")
        first = 0 if view.runs_backwards else view.offset
        self.spans.setdefault((view.buffer, first), View(view.buffer, (view.buffer.size - first,), (1,), first))
        alignment = next(width for width in (8, 4, 2, 1) if divides(width, first))
        pointer = Pointer(list(self.spans).index((view.buffer, first)), view.dtype, alignment)
        return view._replace(buffer=pointer, offset=view.offset - first)  # type: ignore[arg-type]


def launch(
    gpu: Gpu,
    what: str,
    out: View,
    groups: Dim,
    generator: Callable[..., None],
    arguments: tuple[Any, ...],
    status: View | None,
    uses_matrices: bool,
) -> GraphStep:
    operands = _Operands()
    _, status, arguments = _mapped((out, status, arguments), View, operands.pointing)
    write, *reads = operands.spans.values()

    def write_kernel() -> Written:
        kernel = Kernel(gpu.limits, len(operands.spans), status, uses_matrices=uses_matrices)
        generator(kernel, *arguments)
        return Written(kernel.finish(), kernel.push_bytes, [size.terms for size in kernel.parameters])

    def compile_kernel() -> Pipeline | None:
        spirv, push_bytes, terms = cached(repr(_mapped(key, FunctionType, lambda each: each.__name__)), write_kernel)
        if push_bytes > gpu.limits.push_bytes or len(terms) > _MOST_PARAMETERS:
            return None
        return Pipeline(gpu.compile(what, spirv, push_bytes), terms)

    while True:
        key = (gpu.limits, generator, status, _mapped(arguments, Size, lambda size: frozenset(size.terms.items())))
        if pipeline := gpu.pipeline(key, compile_kernel):
            break
        arguments = _mapped(arguments, Size, int)  # too many sizes to pass: build them in
    parameters = [current_trace().scope.polynomial(terms) for terms in pipeline.parameters]
    grid = (groups, 1, 1) if groups <= _MOST_GROUPS else (GRID_WIDTH, ceil_div(groups, GRID_WIDTH), 1)

    def build(binding: Binding) -> Any:
        words = binding.reserve(ffi.sizeof("struct ggml_vk_launch"))
        binding.track(words, (address_of(pipeline.handle.result()), *grid, len(parameters), *parameters))
        node = checked.ggml_custom_4d(binding.context, lib.GGML_TYPE_I8, 1, 1, 1, 1, ffi.NULL, 0, ffi.NULL, 1, words)
        for at, view in enumerate(reads):
            node.src[at] = binding.tensor(view)
        node.type = binding.type_of(write)
        return binding.place(node, write)

    return GraphStep(what, reads, write, build, shape=out.shape)
