"""The runtimes that can be compared, each in the settings that may suit it best."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import zoo
from benchmarks.accuracy import reference_session
from benchmarks.feeds import Feeds
from benchmarks.sources import Export

Runner = Callable[[Feeds], list[np.ndarray]]


class Variant(NamedTuple):
    """One way to run a model: `load(name, example, **options)` returns a function from feeds to outputs."""

    peer: str
    precision: str  # the standard that it is held to: "exact" or "fast"
    setting: str
    load: Callable[..., Runner]
    options: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.peer} {self.setting}"


def ggml(name: str, _: Feeds, **settings: Any) -> Runner:
    import ggml_py as gg

    return functools.partial(gg.InferenceSession(zoo.path(name), **settings).run, None)


def onnxruntime_cpu(name: str, _: Feeds, threads: int = 0) -> Runner:
    return functools.partial(reference_session(zoo.path(name), threads=threads).run, None)


@functools.cache
def _webgpu_device() -> Any:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    # ONNX Runtime looks for GPUs in sysfs, and so misses lavapipe and the cards of many containers. Dawn finds them.
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name())


def webgpu_session(
    name: str, fixed: Feeds, half: bool = False, half_io: bool = False, capture: bool = False, f32_sums: bool = False
) -> Any:
    """A session whose inputs have the shapes of those in `fixed`, so that shape arithmetic folds away."""
    import onnx
    import onnxruntime as ort
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = onnx.load(zoo.path(name))
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, np.shape(fixed.get(value.name, 0))):
            axis.dim_value = size
    if half:
        converter = OnnxModel(model)
        converter.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=not half_io)
        converter.topological_sort()
        model = converter.model
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.enable_mem_pattern = not capture
    switches = {"enableGraphCapture": capture, "enableInt64": True, "enableMatmulFp32Accumulation": f32_sums}
    settings = {key: str(int(value)) for key, value in switches.items()} | {"validationMode": "disabled"}
    options.add_provider_for_devices([_webgpu_device()], settings)
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def webgpu_session_of_file(name: str, _: Feeds) -> Any:
    """The quickest to open: the file as it is."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_provider_for_devices([_webgpu_device()], {"validationMode": "disabled"})
    return ort.InferenceSession(zoo.path(name), options, enable_fallback=False)


def webgpu(name: str, example: Feeds, capture: bool, **settings: bool) -> Runner:
    session = webgpu_session(name, example, capture=capture, **settings)
    if not capture:
        return functools.partial(session.run, None)

    def allocate(like: np.ndarray) -> Any:
        return session.create_ortvalue_from_shape_and_type(like.shape, like.dtype, "webgpu")

    binding, buffers = session.io_binding(), {key: allocate(array) for key, array in example.items()}
    for key, buffer in buffers.items():
        binding.bind_ortvalue_input(key, buffer)
    for output, like in zip(session.get_outputs(), onnxruntime_cpu(name, example)(example)):
        binding.bind_ortvalue_output(output.name, allocate(like))

    def run(feeds: Feeds) -> list[np.ndarray]:
        for key, array in feeds.items():
            buffers[key].update_inplace(array)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    return run


def openvino(name: str, _: Feeds, dtype: str) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports to Intel
    import openvino as ov

    settings = {"INFERENCE_PRECISION_HINT": dtype, "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(zoo.path(name), "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


def pytorch(name: str, example: Feeds, half: bool, graph: bool) -> Runner:
    import torch

    source = zoo.model(name).source
    if not isinstance(source, Export):
        raise NotImplementedError("the model has no PyTorch form here")
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # TF32 has no more digits than F16
    dtype = torch.float16 if half else torch.float32
    module = source.module(list(example), attention="sdpa").to("cuda", dtype)

    def forward(tensors: list[Any]) -> list[Any]:
        return [output.float() for output in module(*(t.to(dtype) if t.is_floating_point() else t for t in tensors))]

    buffers = [torch.from_numpy(array).cuda() for array in example.values()]
    if graph:
        with torch.cuda.stream(torch.cuda.Stream()):  # libraries must set themselves up before the recording
            for _ in range(3):
                forward(buffers)
        torch.cuda.synchronize()
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            recorded_outputs = forward(buffers)

    def run(feeds: Feeds) -> list[np.ndarray]:
        for buffer, array in zip(buffers, feeds.values()):
            buffer.copy_(torch.from_numpy(array))
        if graph:
            recording.replay()
        return [output.cpu().numpy() for output in (recorded_outputs if graph else forward(buffers))]

    return run


def ncnn(name: str, example: Feeds, half: bool) -> Runner:
    import ncnn

    (first, *others) = example.values()
    if others or first.dtype != np.float32 or len(first) != 1:
        raise NotImplementedError("needs one float input with a batch of 1")
    network = ncnn.Net()
    network.opt.use_vulkan_compute = True
    network.opt.use_fp16_packed = network.opt.use_fp16_storage = network.opt.use_fp16_arithmetic = half
    network.set_vulkan_device(ncnn.get_default_gpu_index())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").symlink_to(zoo.path(name).resolve())
        converter = Path(find_spec("pnnx").origin).with_name("pnnx")  # type: ignore[union-attr, arg-type]
        shape = ",".join(map(str, first.shape))
        command = [str(converter), "model.onnx", f"inputshape=[{shape}]", "fp16=0"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        if network.load_param(f"{folder}/model.ncnn.param") or network.load_model(f"{folder}/model.ncnn.bin"):
            raise NotImplementedError("pnnx left layers that ncnn lacks")

    def run(feeds: Feeds) -> list[np.ndarray]:
        (array,) = feeds.values()
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(array[0]))
            return [np.array(extractor.extract(output)[1])[None] for output in sorted(network.output_names())]

    return run


VARIANTS = [
    Variant("ort", "exact", "F32", onnxruntime_cpu, {}),
    Variant("webgpu", "exact", "F32", webgpu, {"capture": False}),
    Variant("webgpu", "exact", "F32 captured", webgpu, {"capture": True}),
    Variant("webgpu", "fast", "F16", webgpu, {"capture": False, "half": True}),
    Variant("webgpu", "fast", "F16 captured", webgpu, {"capture": True, "half": True}),
    Variant("webgpu", "fast", "F16 captured, F32 sums", webgpu, {"capture": True, "half": True, "f32_sums": True}),
    Variant("openvino", "exact", "F32", openvino, {"dtype": "f32"}),
    Variant("openvino", "fast", "BF16", openvino, {"dtype": "bf16"}),
    Variant("torch", "exact", "F32", pytorch, {"half": False, "graph": False}),
    Variant("torch", "fast", "F16", pytorch, {"half": True, "graph": False}),
    Variant("torch-graph", "exact", "F32", pytorch, {"half": False, "graph": True}),
    Variant("torch-graph", "fast", "F16", pytorch, {"half": True, "graph": True}),
    Variant("ncnn", "exact", "F32", ncnn, {"half": False}),
    Variant("ncnn", "fast", "F16", ncnn, {"half": True}),
]
# The module whose presence says that a peer can run. Only PyTorch's CUDA builds bring triton.
MODULES = {
    "ort": "onnxruntime",
    "webgpu": "onnxruntime_ep_webgpu",
    "openvino": "openvino",
    "torch": "triton",
    "torch-graph": "triton",
    "ncnn": "pnnx",
}


def present(device: str) -> list[str]:
    """The installed peers; against our CPU, only those that use the CPU."""
    peers = ["ort", "openvino"] if device == "cpu" else list(MODULES)
    return [peer for peer in peers if find_spec(MODULES[peer])]
