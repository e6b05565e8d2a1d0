"""A depthwise convolution through ggml's C API, as a C program would write it. Nothing here is checked."""

import numpy as np

from ggml_py.raw import ffi, lib


def depthwise(image, kernel, backend, stride=1, pad=0, dilation=1):
    """`image` is (batch, channels, height, width), and `kernel` is (channels, 1, height, width)."""
    size = 3 * lib.ggml_tensor_overhead() + lib.ggml_graph_overhead()
    ctx = lib.ggml_init({"mem_size": size, "mem_buffer": ffi.NULL, "no_alloc": True})
    src = lib.ggml_new_tensor_4d(ctx, lib.GGML_TYPE_F32, *image.shape[::-1])
    knl = lib.ggml_new_tensor_4d(ctx, lib.GGML_TYPE_F32, *kernel.shape[::-1])
    out = lib.ggml_conv_2d_dw_direct(ctx, knl, src, stride, stride, pad, pad, dilation, dilation)
    graph = lib.ggml_new_graph(ctx)
    lib.ggml_build_forward_expand(graph, out)

    buffer = lib.ggml_backend_alloc_ctx_tensors(ctx, backend)
    for tensor, values in ((src, image), (knl, kernel)):
        values = np.ascontiguousarray(values, np.float32)
        lib.ggml_backend_tensor_set(tensor, ffi.from_buffer(values), 0, values.nbytes)
    lib.ggml_backend_graph_compute(backend, graph)
    result = np.empty(list(out.ne)[::-1], np.float32)
    lib.ggml_backend_tensor_get(out, ffi.from_buffer(result), 0, result.nbytes)

    lib.ggml_backend_buffer_free(buffer)
    lib.ggml_free(ctx)
    return result


if __name__ == "__main__":
    cpu = lib.ggml_backend_cpu_init()
    lib.ggml_backend_cpu_set_n_threads(cpu, 2)
    print("Each cell counts its neighbours and itself:")
    print(depthwise(np.ones((1, 1, 3, 4)), np.ones((1, 1, 3, 3)), cpu, pad=1)[0, 0])
    lib.ggml_backend_free(cpu)
