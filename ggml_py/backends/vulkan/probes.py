"""The kernel that shows which elements of its cooperative matrices a device gives each thread."""

import numpy as np

from ggml_py.backends.vulkan.fragments import element_of, matrix_types
from ggml_py.backends.vulkan.kernel import Kernel, Limits, Pointer
from ggml_py.backends.vulkan.spirv import Shared
from ggml_py.backends.vulkan.values import F32, I32
from ggml_py.compiler.views import View, dense_strides


def fragment_probe(limits: Limits) -> tuple[bytes, tuple[int, int, int]]:
    """And the shape of the float32 array that it fills, at its only address."""
    assert limits.matrix
    shape = (3, limits.subgroup_size, max(limits.matrix) ** 2 // limits.subgroup_size)
    out = View(Pointer(0, np.dtype(np.float32), 1), shape, dense_strides(shape))  # type: ignore[arg-type]
    kernel = Kernel(limits, 1, None, uses_matrices=True)
    kernel.threads = limits.subgroup_size
    for number, type_ in enumerate(matrix_types(limits.matrix)):
        assert type_.matrix
        (rows, columns, _), scalar = type_.matrix, type_._replace(matrix=None)
        places = Shared(kernel, scalar, rows * columns)
        for place in kernel.loop(kernel.thread, rows * columns, kernel.threads):
            places[place] = place.to(F32).to(scalar)
        kernel.barrier()
        matrix, count = places.load_matrix(type_, 0, columns), rows * columns // kernel.threads
        length = kernel.emit("CooperativeMatrixLengthKHR", I32._replace(kind="uint"), kernel.type_id(type_))
        for at in range(count):  # some devices give each element to two threads, which spoils the answer
            value = length.equals(count).select(element_of(matrix, at).to(F32), 0)
            kernel.write(out, kernel.dot([number, kernel.thread, at], out.strides), [value])
    return kernel.finish(), shape
