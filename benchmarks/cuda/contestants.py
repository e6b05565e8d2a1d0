"""One network in one runtime, in a process of its own."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy import relative_error
from benchmarks.cuda.networks import exported, feeds_of, module_of
from benchmarks.peers import Variant

_WARM_UP, _FEWEST_RUNS = 3, 5


class Runs(NamedTuple):
    on_device: Callable[[], object]
    through_numpy: Callable[[], np.ndarray]
    explain: Callable[[], object] = str


def ours(case: str, folder: Path, precision: str) -> Runs:
    import ggml_py as gg

    feeds = feeds_of(case)
    session = gg.InferenceSession(exported(case, folder) / "model.onnx", device="gpu", precision=precision)
    binding = session.io_binding()
    for name, array in feeds.items():
        # The host looks at token ids, to make masks and positions.
        where = "gpu" if array.dtype.kind == "f" else "cpu"
        binding.bind_ortvalue_input(name, gg.OrtValue.ortvalue_from_numpy(array, where))
    binding.bind_output("y", "gpu")
    return Runs(
        lambda: session.run_with_iobinding(binding), lambda: session.run(None, feeds)[0], lambda: session.explain(feeds)
    )


def cuda(case: str, _: Path, precision: str) -> Runs:
    """A CUDA graph with pinned copies. In float16 it is also compiled, and images are channels-last."""
    import torch

    torch.set_num_threads(4)
    dtype = torch.float16 if precision == "fast" else torch.float32
    on_host = [torch.from_numpy(array) for array in feeds_of(case).values()]
    pinned, on_device = [each.pin_memory() for each in on_host], [each.cuda() for each in on_host]
    layout = torch.channels_last if precision == "fast" and on_host[0].ndim == 4 else torch.preserve_format
    module = module_of(case).to("cuda", dtype, memory_format=layout)

    def forward(first: Any, *others: Any) -> Any:
        first = first.to(dtype, memory_format=layout) if first.is_floating_point() else first
        return module(first, *(each.to(dtype) for each in others)).float().contiguous()

    step = torch.compile(forward) if precision == "fast" else forward
    with torch.cuda.stream(torch.cuda.Stream()):  # libraries must set themselves up before the capture
        for _turn in range(_WARM_UP):
            step(*on_device)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(*on_device)
    fetched = torch.empty(result.shape, pin_memory=True)

    def replay() -> object:
        graph.replay()
        torch.cuda.synchronize()
        return step  # which owns the weights

    def through_numpy() -> np.ndarray:
        for source, stage, target in zip(on_host, pinned, on_device):
            target.copy_(stage.copy_(source), non_blocking=True)
        graph.replay()
        return fetched.copy_(result).clone().numpy()

    return Runs(replay, through_numpy)


def _median_milliseconds(run: Callable[[], object], seconds: float) -> float:
    for _ in range(_WARM_UP):
        run()
    marks = [time.perf_counter()]
    while len(marks) <= _FEWEST_RUNS or marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return 1000 * statistics.median(np.diff(marks))


class Contestant:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def load(self, case: str, folder: Path) -> float:
        """Gives the result's error."""
        self._runs: Any = self._variant.load(case, folder, self._variant.precision)
        self._runs.on_device()
        return relative_error(self._runs.through_numpy(), np.load(exported(case, folder) / "expected.npy"))

    def time(self, seconds: float) -> tuple[float, float]:
        """On the device, and through numpy."""
        on_device, through_numpy = (_median_milliseconds(run, seconds) for run in self._runs[:2])
        return on_device, through_numpy

    def explain(self) -> str:
        return str(self._runs.explain())

    def first_result(self, case: str, folder: Path) -> float:
        """Seconds, from opening the file."""
        import ggml_py as gg

        path, feeds, start = exported(case, folder) / "model.onnx", feeds_of(case), time.perf_counter()
        gg.InferenceSession(path, device="gpu", precision=self._variant.precision).run(None, feeds)
        return time.perf_counter() - start
