"""Kernels are written for the limits of other GPUs, and must keep within them. None is run."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import ggml_py as gg
from ggml_py.backends.vulkan.device import Gpu, gpu_for
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.target import GpuTarget

DEVICES = {
    "wide subgroups": Limits(64, 36, 32 << 10, None, False, False, True),
    "little shared memory": Limits(32, 48, 32 << 10, (16, 16, 16), True, False, True),
    "narrow subgroups": Limits(16, 8, 48 << 10, (8, 16, 16), True, False),
    "no matrices": Limits(8, 6, 32 << 10, None, False, False, True),
}


class Lowered(BaseException):
    pass


@pytest.fixture(params=DEVICES)
def kernels_of(request, gpu, monkeypatch):
    lower, labels = GpuTarget.lower, []

    def lower_and_stop(target, graph):
        lower(target, graph)
        raise Lowered

    monkeypatch.setenv("GGML_PY_CACHE", "off")
    monkeypatch.setattr(gpu_for(gg.find_device(gpu)), "limits", DEVICES[request.param])
    monkeypatch.setattr(Gpu, "pipeline", lambda _, label, spirv: labels.append(label))
    monkeypatch.setattr(GpuTarget, "lower", lower_and_stop)

    def labels_for(nodes, feeds, constants):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
        graph = helper.make_graph(nodes, "g", inputs, [helper.make_empty_tensor_value_info("y")], weights)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        )
        with pytest.raises(Lowered):
            gg.InferenceSession(model, device=gpu).run(None, feeds)
        return " ".join(labels)

    return labels_for


@pytest.mark.parametrize(("heads", "shared", "size"), [(16, 2, 128), (4, 1, 256), (9, 3, 64)])
@pytest.mark.parametrize(("past", "steps"), [(500, 1), (2000, 1), (0, 300)])
def test_attention(kernels_of, heads, shared, size, past, steps):
    feeds = {
        name: np.zeros((1, steps, count * size), np.float16) for name, count in zip("qkv", (heads, shared, shared))
    }
    feeds |= dict.fromkeys(("past_k", "past_v"), np.zeros((1, shared, past, size), np.float16))
    feeds |= {"last": np.int32([past + steps - 1]), "total": np.array(past + steps, np.int32)}
    node = helper.make_node(
        "GroupQueryAttention",
        list(feeds),
        ["y", "a", "b"],
        domain="com.microsoft",
        num_heads=heads,
        kv_num_heads=shared,
    )
    assert "attention" in kernels_of([node], feeds, {})


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 576, 576), (2, 2560, 512), (4, 1280, 512), (8, 1024, 9000), (200, 1024, 512)]
)
def test_a_gated_layer(kernels_of, rows, depth, columns):
    sizes = {"K": depth, "N": columns, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    nodes = [
        helper.make_node("LayerNormalization", ["x", "gain"], ["n"]),
        *(helper.make_node("MatMulNBits", ["n", "levels", f"{name}.scales"], [name], **sizes) for name in "ab"),
        helper.make_node("Mul", ["a", "b"], ["y"]),
    ]
    constants = {"gain": np.ones(depth, np.float32), "levels": np.ones((columns, depth // 32, 16), np.uint8)}
    constants |= {f"{name}.scales": np.full((columns, depth // 32), at, np.float32) for at, name in enumerate("ab", 1)}
    labels = kernels_of(nodes, {"x": np.ones((1, rows, depth), np.float32)}, constants)
    assert ("matvec + matvec" if rows <= 8 else "matmul") in labels
